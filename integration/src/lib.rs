//! The harness for end-to-end tests and benchmarks.
//!
//! A test starts a [`Machine`], and on it whatever it needs: a kubelet, a Mesos, a control plane or a whole cluster.
//! [`Machine::check`] and [`Machine::step`] name the parts of a test. The harness is synchronous, and panics on any
//! error, which fails the test.
//!
//! | module | job |
//! |---|---|
//! | `machine`, `namespaces` | One test's directory, network, mounts and commands. `cleanup.sh` removes them. |
//! | `checks` | Named checks and steps. |
//! | `runtime`, `daemon`, `containers` | The machine's dockerd or containerd, and its containers. |
//! | `leaks` | Finds what is left on a machine. |
//! | `process` | Child processes, with their output captured. |
//! | `kubelet`, `run` | A standalone kubelet with short manifests, and `mesolet run`. |
//! | `mesos` | A master and an agent. |
//! | `real_mesos`, `real_mesos_setup` | Apache Mesos in their place. |
//! | `real_mesos_profile`, `acls` | Its configurations, and its ACL files. |
//! | `control_plane` | etcd, an API server and its controllers. |
//! | `kubectl`, `objects`, `api` | Clients of an API server. |
//! | `cluster`, `host` | A whole cluster, by `mesolet local up`, and one of its hosts. |
//! | `pod_network` | Sockets inside a pod's or a host's network namespace. |
//! | `image`, `registry`, `registry_proxy` | The test image, a registry with variants of it, and stalled downloads. |
//! | [`http`], `wait`, `system`, `settings` | Plain requests, polling, `/proc`, and the environment variables. |

#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

mod acls;
mod api;
mod checks;
mod cluster;
mod containers;
mod control_plane;
mod daemon;
mod host;
pub mod http;
mod image;
mod kubectl;
mod kubelet;
mod leaks;
mod machine;
mod mesos;
mod namespaces;
mod objects;
mod pod_network;
mod process;
mod real_mesos;
mod real_mesos_profile;
mod real_mesos_setup;
mod registry;
mod registry_proxy;
mod run;
mod runtime;
mod settings;
mod system;
mod wait;

pub use acls::{Acls, TESTER};
pub use api::Api;
pub use cluster::Cluster;
pub use control_plane::ControlPlane;
pub use host::ClusterHost;
pub use image::IMAGE;
pub use kubectl::Kubectl;
pub use kubelet::{Kubelet, pod};
pub use machine::Machine;
pub use mesos::Mesos;
pub use namespaces::{NODE_IP, NODE_NAME};
pub use nix::sys::signal::Signal;
pub use pod_network::NetworkNamespace;
pub use process::{Output, Process};
pub use real_mesos::{PRINCIPAL, READER, RealMesos, SECRET};
pub use real_mesos_profile::Profile;
pub use registry::Registry;
pub use registry_proxy::RegistryProxy;
pub use runtime::{Container, Runtime};
pub use settings::{binary_under_test, mesos_installation, mesos_profile, uses_systemd};
pub use system::ProcessInfo;
pub use wait::{WaitResult, wait_for};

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
