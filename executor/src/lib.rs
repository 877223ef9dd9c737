//! The Mesos side of a node. It is three processes of one binary, so that a crash or an upgrade restarts no pod:
//!
//! - The **supervisor** is what Mesos starts and watches. It only keeps the other two running.
//! - The **child** does the work: it talks to the agent, and runs the kubelet. It dies with the supervisor.
//! - The **warden** outlives the other two, and kills the pods if they die.
//!
//! A task arrives in `agent`, is decoded in `child::pods`, and enters the table in `tasks`. When the table starts it,
//! `child::pods` queues its pod for the kubelet in `child::embedded`. The kubelet's reports go back through the table,
//! which turns them into status updates.
//!
//! An upgrade arrives as a framework message. The child fetches the program (`upgrade`), checkpoints the upgrade and
//! exits. The supervisor starts the new child on *trial*: if it does not become ready within the scheduler's
//! `--upgrade-timeout`, the previous program is started again (`supervisor::versions`). The supervisor is not upgraded.
//!
//! | module | job |
//! |---|---|
//! | `entry` | [`run`], which becomes one of the three processes. |
//! | `supervisor`, `child`, `warden` | The three processes. |
//! | `handover` | What the supervisor passes to the other two, and the messages between them. |
//! | `descriptors` | Inheriting file descriptors from the supervisor. |
//! | `tasks` | The task table: a pure state machine that decides each task's status, and when the executor exits. |
//! | `agent` | The subscription to the Mesos agent. |
//! | `drain` | Asks the agent whether it is being drained. |
//! | `environment` | The variables that the agent sets. |
//! | `cluster` | With an API server: the node's certificates, and the watch of its pods. |
//! | `machine` | The machine's capacity, as the agent declares it. |
//! | `checkpoint` | The files from which a restarted child recovers its tasks. |
//! | `upgrade` | Fetching a new program, and deciding when the old child exits and when the new one passes its trial. |
//! | `output` | Copying pods' logs and events into the sandbox. |
//! | `log_file` | Rotating the executor's own log. |
//! | `volumes` | Linking tasks' persistent volumes into the node's directory. |
//! | `root` | Locking and cleaning the node's directory, `--root-dir`. |
//! | `mounts` | Joining the container runtime's mount namespace. |
//! | `cgroups` | Leaving Mesos's cgroups. |
//! | `error` | [`Error`]: why one of the processes cannot start. |

mod agent;
mod cgroups;
mod checkpoint;
mod child;
mod cluster;
mod descriptors;
mod drain;
mod entry;
mod environment;
mod error;
mod handover;
mod log_file;
mod machine;
mod mounts;
mod output;
mod root;
mod supervisor;
mod tasks;
mod upgrade;
mod volumes;
mod warden;

pub use entry::run;
pub use error::Error;
pub use handover::ProcessRole;
