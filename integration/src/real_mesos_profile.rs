//! The ways in which the tests configure Apache Mesos. `real_mesos.sh` has the flags of each.

/// How the masters and agents of a machine are configured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    /// Mesos's defaults: no TLS, no authentication, the POSIX isolators, and 2 s for an executor to subscribe again,
    /// whatever `--executor-reregistration-timeout` a test gives.
    AsInstalled,
    /// Mutual TLS, authentication everywhere, and the cgroup, filesystem and PID isolators.
    Secure,
    /// As `Secure`, with enforced disk quotas, ports and CPU limits, and the shipped ACLs.
    Hardened,
    /// No TLS and no authentication, with the cgroup isolators. Only a test can choose it.
    Open,
}

impl Profile {
    /// Those that `MESOLET_TEST_MESOS_PROFILE` can name.
    pub(crate) const SELECTABLE: [Self; 3] = [Self::Secure, Self::AsInstalled, Self::Hardened];

    pub fn name(self) -> &'static str {
        match self {
            Self::AsInstalled => "as-installed",
            Self::Secure => "secure",
            Self::Hardened => "hardened",
            Self::Open => "open",
        }
    }

    /// Whether TLS and authentication are on.
    pub fn authenticates(self) -> bool {
        matches!(self, Self::Secure | Self::Hardened)
    }
}
