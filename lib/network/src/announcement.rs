//! What a machine tells the others about its place in the network, so that both ends of a path choose alike.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// On a Node, while a process keeps its routes.
pub const PEER_ANNOTATION: &str = "k8s.mesosphere.io/peer";
const VERSION: u32 = 1;
pub(crate) const MAX_SUBNETS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Announcement {
    version: u32,
    /// The addresses to which it sends pods' packets directly.
    pub(crate) subnets: Vec<IpNet>,
    /// Of the link that has its address.
    pub(crate) mtu: u16,
    /// `None` if it takes no VXLAN. Otherwise its firewall already stops its pods from sending any.
    pub(crate) vxlan: Option<VxlanListener>,
}

/// Each machine chooses its own, so that two nodes on one machine can each have a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct VxlanListener {
    pub(crate) port: u16,
    pub(crate) vni: u32,
}

impl Announcement {
    pub(crate) fn new(subnets: Vec<IpNet>, mtu: u16, vxlan: Option<VxlanListener>) -> Self {
        Self { version: VERSION, subnets, mtu, vxlan }
    }

    /// `None` for another version, and for values that the kernel would refuse.
    pub(crate) fn checked(self) -> Option<Self> {
        let is_valid = self.version == VERSION
            && self.subnets.len() <= MAX_SUBNETS
            && self
                .vxlan
                .is_none_or(|vxlan| vxlan.port != 0 && vxlan.vni >> 16 == u32::from(VxlanListener::VNI_PREFIX));
        is_valid.then_some(self)
    }

    pub(crate) fn is_on_link(&self, address: IpAddr) -> bool {
        self.subnets.iter().any(|subnet| subnet.contains(&address))
    }
}

impl VxlanListener {
    /// The first byte of every VNI, by which a firewall knows mesolet's VXLAN.
    pub(crate) const VNI_PREFIX: u8 = 109;

    pub(crate) fn new(tag: u16, port: u16) -> Self {
        Self { port, vni: u32::from(Self::VNI_PREFIX) << 16 | u32::from(tag) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_version_with_usable_values_is_read() {
        let read = |text: &str| serde_json::from_str::<Announcement>(text).unwrap().checked();
        let stored = r#"{"version":1,"subnets":["10.0.0.0/24"],"mtu":1500,"vxlan":{"port":8473,"vni":7143425}}"#;
        let expected = Announcement::new(vec!["10.0.0.0/24".parse().unwrap()], 1500, Some(VxlanListener::new(1, 8473)));
        assert_eq!(read(stored), Some(expected));
        for (good, bad) in [(":1,", ":2,"), ("8473", "0"), ("7143425", "1")] {
            assert_eq!(read(&stored.replace(good, bad)), None, "{bad}");
        }
    }
}
