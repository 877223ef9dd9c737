//! Makes every dial once, and says where the result differs from the model's.

use std::collections::BTreeMap;
use std::sync::Arc;

use mesolet_integration::wait_for;

use super::dials::{Dial, Party};
use super::model::Model;
use super::sockets::{Endpoint, Leak, Open, dial_marked};

/// One in this many allowed connections stays open while the next set is applied.
const KEEP_ONE_IN: usize = 5;
/// A connection that fails costs a timeout, so no more are tried after this many.
pub(super) const MOST_FAILURES: usize = 4;

/// What went wrong, and with which dial if that is known.
type Disagreement = (Option<Dial>, String);

pub(super) struct Prober<'a> {
    endpoints: &'a [Arc<Endpoint>],
    dials: &'a [Dial],
    kept: Vec<(Dial, Open<'a>)>,
    /// For each kind of dial, how many were denied and how many allowed.
    pub(super) counts: BTreeMap<String, [usize; 2]>,
}

impl<'a> Prober<'a> {
    pub(super) fn new(endpoints: &'a [Arc<Endpoint>], dials: &'a [Dial]) -> Self {
        Self { endpoints, dials, kept: Vec::new(), counts: BTreeMap::new() }
    }

    /// Waits for kube-proxy, and then shows that a leak on any dial would be seen.
    pub(super) fn check_without_policies(&self, parties: &[Party]) {
        for dials in self.dials.chunk_by(|a, b| a.client == b.client) {
            self.endpoints[dials[0].client].network.enter(|| {
                for dial in dials {
                    let server = &self.endpoints[dial.server];
                    let open = || server.open(dial.protocol, dial.target, dial.port, None).map(drop);
                    wait_for(&describe(dial, parties), open);
                    dial_marked(dial.protocol, dial.target);
                    wait_for("a marked packet to be seen", || !server.leaks().is_empty());
                }
            });
        }
    }

    pub(super) fn compare(&mut self, model: &Model, parties: &[Party], round: usize) -> Vec<Disagreement> {
        let (mut failures, mut marked, endpoints) = (Vec::new(), Vec::new(), self.endpoints);
        let mut count = |kind: String, allowed: bool| self.counts.entry(kind).or_default()[usize::from(allowed)] += 1;
        for (dial, open) in std::mem::take(&mut self.kept) {
            let allowed = dial.is_allowed(model, parties);
            count("open connections".into(), allowed);
            if !allowed {
                marked.push((dial, open.send_marked(), "an open connection"));
            } else if failures.len() < MOST_FAILURES
                && let Err(error) = open.exchange()
            {
                failures.push((Some(dial), format!("cut while open: {}: {error}", describe(&dial, parties))));
            }
        }
        let mut judged = Vec::from_iter(self.dials.iter().map(|dial| (*dial, dial.is_allowed(model, parties))));
        for (dial, allowed) in &judged {
            let place = if parties[dial.client].agent == parties[dial.server].agent { "within" } else { "across" };
            count(format!("{:?}, {}, {place}", dial.route, dial.protocol.name()), *allowed);
        }
        // The denied go first, so that they have had all the others' time to arrive.
        judged.sort_by_key(|(_, allowed)| *allowed);
        let mut turn = round;
        for dials in judged.chunk_by(|(a, _), (b, _)| a.client == b.client) {
            endpoints[dials[0].0.client].network.enter(|| {
                for &(dial, allowed) in dials {
                    turn += 1;
                    if !allowed {
                        marked.push((dial, dial_marked(dial.protocol, dial.target), "a new connection"));
                    } else if failures.len() < MOST_FAILURES {
                        match endpoints[dial.server].open(dial.protocol, dial.target, dial.port, None) {
                            Ok(open) if turn.is_multiple_of(KEEP_ONE_IN) => self.kept.push((dial, open)),
                            Ok(_) => {}
                            Err(error) => {
                                failures.push((Some(dial), format!("blocked: {}: {error}", describe(&dial, parties))));
                            }
                        }
                    }
                }
            });
        }
        let leaks =
            endpoints.iter().enumerate().flat_map(|(at, it)| it.leaks().into_iter().map(move |leak| (at, leak)));
        leaks.map(|(at, leak)| attribute(&leak, at, &marked, parties)).chain(failures).collect()
    }
}

/// Finds the dial by its client's port, which is lost if the packet was masqueraded.
fn attribute(leak: &Leak, at: usize, marked: &[(Dial, u16, &str)], parties: &[Party]) -> Disagreement {
    let found = marked.iter().find(|(dial, port, _)| {
        let arrived = (dial.server, *port, dial.port) == (at, leak.source.port(), leak.port);
        dial.protocol == leak.protocol && (arrived || (dial.client, *port) == (at, leak.port))
    });
    let of = found.map(|(dial, _, what)| format!(", of {what} {}", describe(dial, parties))).unwrap_or_default();
    let (name, protocol) = (&parties[at].name, leak.protocol.name());
    (found.map(|(dial, ..)| *dial), format!("leak: {name} got {protocol} from {} on {}{of}", leak.source, leak.port))
}

fn describe(dial: &Dial, parties: &[Party]) -> String {
    let [client, server] = [dial.client, dial.server].map(|index| &parties[index].name);
    format!("{client} -> {server}:{} {} by {:?} {}", dial.port, dial.protocol.name(), dial.route, dial.target)
}
