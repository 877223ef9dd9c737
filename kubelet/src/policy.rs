//! The choices that depend on the program that embeds the kubelet.

use mesolet_podsource::Source;

/// The default suits a kubelet that has the machine to itself. Users cannot set any of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodePolicy {
    /// A source, besides the API server, whose pods a scheduler has placed on this node. Their node selectors are not
    /// checked again, and by default they may use the host's namespaces.
    pub scheduled_source: Option<Source>,
    /// Check pods that are adopted after a restart against the current settings, and stop those that are not allowed.
    /// Turn it off if a restart with new settings must affect only later pods.
    pub readmit_adopted_pods: bool,
    /// Reject a new pod if a program on the host listens on one of its host ports. Turn it on if a scheduler can then
    /// place the pod elsewhere; otherwise the pod's sandbox is retried until the port is free.
    pub check_host_listeners: bool,
    /// Keep warnings about containers out of this process's log, since they may quote a command or its output. Turn it
    /// on if others can read that log.
    pub redact_log: bool,
    /// Wait until each checkpoint is on the disk. Turn it off if pods never survive a crash of the machine.
    pub sync_checkpoints: bool,
    /// Take a pod's log files as proof that its containers ran, even if the runtime has nothing of the pod. Turn it off
    /// if another incarnation may have run a pod with the same UID.
    pub trust_logs_without_containers: bool,
    /// Write the disk capacity and the addresses to the Node's status. Turn it off if someone else writes them; the
    /// kubelet then only fills in missing addresses.
    pub report_disk_and_addresses: bool,
}

impl Default for NodePolicy {
    fn default() -> Self {
        Self {
            scheduled_source: None,
            readmit_adopted_pods: true,
            check_host_listeners: false,
            redact_log: false,
            sync_checkpoints: true,
            trust_logs_without_containers: true,
            report_disk_and_addresses: true,
        }
    }
}
