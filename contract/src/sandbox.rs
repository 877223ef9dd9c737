//! The most that the executor's sandbox holds.
//!
//! An agent that enforces disk quotas takes the sum of the tasks' `disk` as the quota of their executor's sandbox, and
//! destroys the executor if it is exceeded. Any task may be the last one left, so each takes either no disk, which sets
//! no quota, or at least [`max_size`].

use mesolet_pod::{Bytes, Mebibytes};

/// The size at which the executor rotates its log. One rotated file is kept.
pub const MAX_LOG_BYTES: u64 = 16 << 20;
/// The executor's and kube-proxy's logs, and what they grow by before they are rotated.
const LOGS: Mebibytes = Mebibytes(96);

/// `program` is the size of mesolet, and `fetched` that of all that the agent fetches. Upgrades add two more copies of
/// mesolet: the last one's, and the download that replaces it.
pub fn max_size(program: Bytes, fetched: Bytes) -> Mebibytes {
    Mebibytes(Bytes(fetched.0 + 2 * program.0).round_up().0 + LOGS.0)
}
