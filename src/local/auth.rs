//! The local Mesos's flags for authentication and ACLs.

use std::path::PathBuf;

use mesolet_local::{AgentAuth, MasterAuth};

#[derive(clap::Args)]
pub(super) struct MasterAuthFlags {
    /// What each principal may do and see, as Mesos's JSON or file://PATH [default: everything]
    #[arg(long, value_name = "JSON")]
    acls: Option<String>,
    /// A file of principals, as {"credentials":[{"principal":"NAME","secret":"SECRET"}]}
    #[arg(long, value_name = "FILE")]
    credentials: Option<PathBuf>,
    /// Admit only agents that have a --credential
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    authenticate_agents: Option<bool>,
    /// Ask schedulers for credentials
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    authenticate_http_frameworks: Option<bool>,
    /// `basic`, which --authenticate-http-frameworks needs
    #[arg(long, value_name = "NAME")]
    http_framework_authenticators: Option<String>,
    /// As in Mesos, this guards none of /api/v1, not even the calls that only read
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    authenticate_http_readonly: Option<bool>,
    /// Ask for credentials on every operator call
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    authenticate_http_readwrite: Option<bool>,
}

impl MasterAuthFlags {
    pub(super) fn settings(self) -> MasterAuth {
        MasterAuth {
            acls: self.acls,
            credentials: self.credentials,
            authenticate_agents: self.authenticate_agents.unwrap_or_default(),
            authenticate_http_frameworks: self.authenticate_http_frameworks.unwrap_or_default(),
            authenticate_http_readonly: self.authenticate_http_readonly.unwrap_or_default(),
            authenticate_http_readwrite: self.authenticate_http_readwrite.unwrap_or_default(),
            http_framework_authenticators: self.http_framework_authenticators,
        }
    }
}

#[derive(clap::Args)]
pub(super) struct AgentAuthFlags {
    /// What each principal may do and see, as Mesos's JSON or file://PATH [default: everything]
    #[arg(long, value_name = "JSON")]
    acls: Option<String>,
    /// A file that says who it is to the master, as {"principal":"NAME","secret":"SECRET"}
    #[arg(long, value_name = "FILE")]
    credential: Option<PathBuf>,
    /// A file of principals, as {"credentials":[{"principal":"NAME","secret":"SECRET"}]}
    #[arg(long, value_name = "FILE")]
    http_credentials: Option<PathBuf>,
    /// A file with the key from which it makes a token for each executor
    #[arg(long, value_name = "FILE")]
    jwt_secret_key: Option<PathBuf>,
    /// Ask executors for their token
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    authenticate_http_executors: Option<bool>,
    /// As in Mesos, this guards none of /api/v1, not even the calls that only read
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    authenticate_http_readonly: Option<bool>,
    /// Ask for credentials on every operator call
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    authenticate_http_readwrite: Option<bool>,
}

impl AgentAuthFlags {
    pub(super) fn settings(self) -> AgentAuth {
        AgentAuth {
            acls: self.acls,
            credential: self.credential,
            http_credentials: self.http_credentials,
            jwt_secret_key: self.jwt_secret_key,
            authenticate_http_executors: self.authenticate_http_executors.unwrap_or_default(),
            authenticate_http_readonly: self.authenticate_http_readonly.unwrap_or_default(),
            authenticate_http_readwrite: self.authenticate_http_readwrite.unwrap_or_default(),
        }
    }
}
