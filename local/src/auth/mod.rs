//! Mesos's own access control, for the master and the agent alike. It applies to the clients that `server` has let in.
//!
//! | module | job |
//! |---|---|
//! | `credentials` | Principals and their secrets, and HTTP basic authentication with them. |
//! | `executor_token` | The token with which an executor proves who it is. |
//! | `acls` | The `--acls` flag, and the rules in it. |
//! | `approver` | What those rules allow one principal. |

mod acls;
mod approver;
mod credentials;
mod executor_token;

pub(crate) use self::acls::{Acls, Permission};
pub(crate) use self::approver::{Approver, executor_user, task_user};
pub(crate) use self::credentials::{Credential, Credentials, Principal, Realm};
pub(crate) use self::executor_token::TokenKey;
