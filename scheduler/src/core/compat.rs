//! Earlier names, kept until their callers have moved to the present ones.

#![allow(dead_code, unused_imports)]

use std::sync::Arc;
use std::time::Instant;

use mesolet_contract::Program;
use mesolet_placement::Node;
use mesolet_pod::PodUid;
use mesolet_proto::v1::AgentId;
use mesolet_proto::v1::master::response::get_agents;
use mesolet_proto::v1::scheduler::Event;

pub(crate) use super::AgentList as Survey;
use super::Core;
pub use super::PlacementHarness as Rehearsal;
pub(crate) use super::is_out_of_contact as is_silence;
use super::notice::Notice;
use super::outbox::Action;
use super::timers::Timers;
pub(crate) use super::{AgentDescription as AgentFacts, AgentOverview as AgentSighting, ExecutorIdentity as Peer};
pub(crate) use super::{LaunchDetails as Placed, Termination as Ending};

macro_rules! renamed {
    ($($old:ident => $new:ident($this:ty $(, $arg:ident: $type:ty)*) $(-> $result:ty)?;)*) => {
        impl Core {
            $(pub(crate) fn $old(self: $this $(, $arg: $type)*) $(-> $result)? { self.$new($($arg),*) })*
        }
    };
}

renamed! {
    hear => handle_event(&mut Self, now: Instant, event: Event);
    disconnected => handle_disconnect(&mut Self);
    supply => set_program(&mut Self, program: Program);
    retire => begin_shutdown(&mut Self);
    deadline => poll_timeout(&Self) -> Option<Instant>;
    next_notice => poll_notice(&mut Self) -> Option<Notice>;
    take_actions => poll_actions(&mut Self) -> Vec<Action>;
    join_cluster => use_api_server(&mut Self, kubelet_port: Option<u16>);
    release => acknowledge_end(&mut Self, uid: &PodUid);
    open_agent => set_node_object(&mut Self, now: Instant, id: &AgentId, node: &Arc<Node>);
    close_agent => remove_node_object(&mut Self, id: &AgentId, name: &str);
    agent_facts => agent_description(&Self, id: &AgentId) -> Option<AgentFacts>;
    ask_about => probe_agent(&mut Self, id: &AgentId) -> bool;
    peer => executor_identity(&Self, id: &AgentId) -> Option<Peer>;
    agent_added => handle_agent_added(&mut Self, now: Instant, listed: &get_agents::Agent);
    agent_removed => handle_agent_removed(&mut Self, id: &AgentId);
    want_survey => request_agent_list(&mut Self, now: Instant);
    surveyed => handle_agent_list(&mut Self, now: Instant, list: Option<Survey>);
    recover_sweeps => restore_dirty_nodes(&mut Self, nodes: Vec<String>);
    owed_sweeps => dirty_nodes(&Self) -> Vec<String>;
    take_sweeps_changed => take_dirty_nodes_changed(&mut Self) -> bool;
    agent_sightings => agent_overviews(&Self) -> Vec<AgentSighting>;
}

impl<K: Clone + Ord> Timers<K> {
    pub(crate) fn set_by(&mut self, key: K, time: Instant) {
        self.set_no_later_than(key, time);
    }
}
