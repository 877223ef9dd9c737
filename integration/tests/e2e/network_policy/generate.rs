//! Seeded policies and labels, over the whole API. There are few distinct keys, values and ports, so that they often
//! meet.

use std::net::Ipv4Addr;

use fastrand::Rng;
use serde_json::{Value, json};

pub(super) const NAMESPACES: [&str; 3] = ["red", "green", "blue"];
/// Every pod listens on these, with both protocols.
pub(super) const PORTS: [u16; 3] = [80, 81, 90];
/// Pod number N has this host port plus N.
pub(super) const HOST_PORTS: u16 = 31000;
/// Pods and namespaces use the same keys, so that a selector applied to the wrong kind of object shows.
const KEYS: [&str; 2] = ["app", "example.com/tier"];
const VALUES: [&str; 3] = ["a", "b", ""];

pub(super) struct Generator<'a> {
    random: Rng,
    /// The addresses around which `ipBlock`s are drawn.
    addresses: &'a [Ipv4Addr],
}

impl<'a> Generator<'a> {
    pub(super) fn new(seed: u64, addresses: &'a [Ipv4Addr]) -> Self {
        Self { random: Rng::with_seed(seed), addresses }
    }

    /// A merge patch that sets or removes every key.
    pub(super) fn labels(&mut self) -> Value {
        let values = [Some("a"), Some("a"), Some("b"), Some("b"), Some(""), None, None];
        Value::from_iter(KEYS.map(|key| (key, self.pick(&values))))
    }

    pub(super) fn policies(&mut self) -> Vec<Value> {
        Vec::from_iter((0..self.random.usize(2..=7)).map(|number| self.policy(number)))
    }

    fn policy(&mut self, number: usize) -> Value {
        let mut spec = json!({});
        self.maybe(&mut spec, 90, "podSelector", |it| it.selector(false));
        self.maybe(&mut spec, 70, "ingress", |it| it.list(0, 3, |it| it.rule("from")));
        self.maybe(&mut spec, 50, "egress", |it| it.list(0, 3, |it| it.rule("to")));
        let types: [&[&str]; 5] = [&[], &["Ingress"], &["Egress"], &["Ingress", "Egress"], &["Egress", "Ingress"]];
        self.maybe(&mut spec, 60, "policyTypes", |it| json!(it.pick(&types)));
        json!({"metadata": {"name": format!("p{number}"), "namespace": self.pick(&NAMESPACES)}, "spec": spec})
    }

    fn rule(&mut self, peers: &str) -> Value {
        let mut rule = json!({});
        self.maybe(&mut rule, 88, peers, |it| it.list(0, 3, Self::peer));
        self.maybe(&mut rule, 70, "ports", |it| it.list(0, 3, Self::port));
        rule
    }

    fn peer(&mut self) -> Value {
        match self.random.u8(..4) {
            0 => json!({"podSelector": self.selector(false)}),
            1 => json!({"namespaceSelector": self.selector(true)}),
            2 => json!({"podSelector": self.selector(false), "namespaceSelector": self.selector(true)}),
            _ => json!({"ipBlock": self.block()}),
        }
    }

    fn block(&mut self) -> Value {
        if self.chance(5) {
            return json!({"cidr": "::/0", "except": ["fd00::/8"]});
        }
        let (anchor, length) = (self.pick(self.addresses), self.pick(&[0, 0, 8, 16, 16, 24, 24, 30, 31, 32]));
        let mut block = json!({"cidr": self.cidr(anchor, length)});
        let inside = |address: &Ipv4Addr| (address.to_bits() ^ anchor.to_bits()).leading_zeros() >= length;
        let inside = Vec::from_iter(self.addresses.iter().copied().filter(inside));
        let longer = Vec::from_iter([16, 24, 30, 31, 32, 32].into_iter().filter(|it| *it > length));
        let exception = |it: &mut Self| {
            let (address, length) = (it.pick(&inside), it.pick(&longer));
            json!(it.cidr(address, length))
        };
        self.maybe(&mut block, if length < 32 { 70 } else { 0 }, "except", |it| it.list(0, 3, exception));
        block
    }

    /// Some keep their host bits, which the API server accepts with a warning.
    fn cidr(&mut self, address: Ipv4Addr, length: u32) -> String {
        let mask = if self.chance(15) { u32::MAX } else { u32::MAX.checked_shl(32 - length).unwrap_or(0) };
        format!("{}/{length}", Ipv4Addr::from_bits(address.to_bits() & mask))
    }

    fn port(&mut self) -> Value {
        let ranges = [(80, 80), (80, 81), (81, 90), (82, 89), (1, 80), (90, 65535), (HOST_PORTS, HOST_PORTS + 3)];
        let mut port = match self.random.u8(..10) {
            0 => json!({}),
            // 1080 is only a Service's port, and must open nothing.
            1..=3 => json!({"port": self.pick(&[80, 80, 81, 81, 90, 90, 1080, HOST_PORTS + 1])}),
            4..=7 => json!({"port": self.pick(&["web", "web", "dns", "dns", "metrics", "unused"])}),
            _ => {
                let (first, last) = self.pick(&ranges);
                json!({"port": first, "endPort": last})
            }
        };
        self.maybe(&mut port, 75, "protocol", |it| json!(it.pick(&["TCP", "TCP", "UDP", "UDP", "UDP", "SCTP"])));
        port
    }

    fn selector(&mut self, of_namespaces: bool) -> Value {
        let mut selector = json!({});
        self.maybe(&mut selector, 35, "matchLabels", |it| match it.random.u8(..10) {
            0 => json!({}),
            1 => json!({KEYS[0]: it.pick(&VALUES), KEYS[1]: it.pick(&VALUES)}),
            2..=5 if of_namespaces => json!({"kubernetes.io/metadata.name": it.pick(&NAMESPACES)}),
            _ => json!({it.pick(&KEYS): it.pick(&VALUES)}),
        });
        self.maybe(&mut selector, 45, "matchExpressions", |it| it.list(0, 2, Self::expression));
        selector
    }

    fn expression(&mut self) -> Value {
        let operator = self.pick(&["In", "NotIn", "Exists", "DoesNotExist"]);
        let mut expression = json!({"key": self.pick(&KEYS), "operator": operator});
        if operator.ends_with("In") {
            expression["values"] = self.list(1, 2, |it| json!(it.pick(&VALUES)));
        }
        expression
    }

    /// An empty list is rarer than the others, since it often allows everything.
    fn list(&mut self, least: usize, most: usize, mut item: impl FnMut(&mut Self) -> Value) -> Value {
        let length = if self.chance(10) { least } else { self.random.usize(1..=most) };
        (0..length).map(|_| item(self)).collect()
    }

    fn maybe(&mut self, object: &mut Value, percent: u8, key: &str, value: impl FnOnce(&mut Self) -> Value) {
        if self.chance(percent) {
            object[key] = value(self);
        }
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.random.u8(..100) < percent
    }

    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.random.usize(..items.len())]
    }
}
