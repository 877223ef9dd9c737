//! The harness for tests that cross processes. `docs/testing.md` shows how to use it.
//!
//! It is synchronous, and panics where a test could only panic too.
//!
//! | module | job |
//! |---|---|
//! | `machine` | One test's [`Machine`]: its directory, its commands, and its removal (`janitor.sh`). |
//! | `namespaces` | Its network, mounts and host name. |
//! | `daemon` | Its dockerd or containerd. |
//! | `containers` | Containers, seen from outside mesolet. |
//! | `leftovers` | The check that nothing is left. |
//! | `process` | Programs, with their output captured. |
//! | `kubelet` | A standalone kubelet, and short manifests. |
//! | `mesos` | A master and an agent. |
//! | `real_mesos` | Apache Mesos in their place. |
//! | `control_plane`, `kubectl` | etcd, an API server and its controllers, and their client. |
//! | `cluster` | A whole cluster, by `mesolet local up`. |
//! | `host`, `api` | One of its hosts, from outside, and a cheap client of its API server. |
//! | `image`, `registry` | The test image, and a registry that serves variants of it. |
//! | `gate` | A relay that stalls a registry's downloads. |
//! | [`http`] | Plain requests. |
//! | `wait` | Waiting for a condition. |

#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

mod api;
mod cluster;
mod containers;
mod control_plane;
mod daemon;
mod gate;
mod host;
pub mod http;
mod image;
mod kubectl;
mod kubelet;
mod leftovers;
mod machine;
mod mesos;
mod namespaces;
mod process;
mod real_mesos;
mod registry;
mod wait;

pub use api::Api;
pub use cluster::Cluster;
pub use containers::Container;
pub use control_plane::ControlPlane;
pub use daemon::{Runtime, uses_systemd};
pub use gate::Gate;
pub use host::Host;
pub use image::IMAGE;
pub use kubectl::Kubectl;
pub use kubelet::{Kubelet, pod};
pub use leftovers::Running;
pub use machine::{Machine, binary_under_test};
pub use mesos::Mesos;
pub use namespaces::{NODE_IP, NODE_NAME};
pub use nix::sys::signal::Signal;
pub use process::{Output, Process};
pub use real_mesos::{PRINCIPAL, RealMesos, SECRET};
pub use registry::Registry;
pub use wait::{Outcome, wait_for};

/// Makes the tests `NAME::docker` and `NAME::cri` of each `fn NAME(machine: &Machine)`.
#[macro_export]
macro_rules! on_both_runtimes {
    ($($(#[$attribute:meta])* $test:ident),+ $(,)?) => {
        $crate::tests_on!($crate::Machine::start($crate::Runtime::Docker); $($(#[$attribute])* $test),+);
    };
}

/// As [`on_both_runtimes`], for tests that inject no fault and need one ordinary agent. With `MESOLET_TEST_MASTER`
/// set, the Docker test uses that Mesos, on the host.
#[macro_export]
macro_rules! on_any_mesos {
    ($($test:ident),+ $(,)?) => { $crate::tests_on!($crate::Machine::for_any_mesos(); $($test),+); };
}

#[doc(hidden)]
#[macro_export]
macro_rules! tests_on {
    ($docker:expr; $($(#[$attribute:meta])* $test:ident),+) => {$(
        mod $test {
            #[test]
            $(#[$attribute])*
            fn docker() {
                super::$test(&$docker);
            }

            #[test]
            $(#[$attribute])*
            fn cri() {
                super::$test(&$crate::Machine::start($crate::Runtime::Cri));
            }
        }
    )+};
}
