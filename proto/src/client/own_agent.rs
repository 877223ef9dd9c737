//! How an executor reaches its agent, by the environment variables that it is started with.

use std::path::PathBuf;

use mesolet_daemon::tls;

use super::{Auth, Settings};
use crate::detect::{self, Endpoint};

#[derive(Clone, Debug)]
pub struct OwnAgent {
    pub endpoint: Endpoint,
    pub settings: Settings,
}

impl OwnAgent {
    /// `address` is the value of `MESOS_AGENT_ENDPOINT`, and `variable` gives the others.
    pub fn new(address: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self, detect::Error> {
        let optional = |name: &str| variable(name).filter(|value| !value.is_empty());
        // Mesos still takes the names that it had before 1.0, and prefers the current ones.
        let ssl = |name: &str| optional(&format!("LIBPROCESS_SSL_{name}")).or_else(|| optional(&format!("SSL_{name}")));
        let domain_socket = optional("MESOS_DOMAIN_SOCKET").map(PathBuf::from);
        let secure = matches!(ssl("ENABLED").as_deref(), Some("1" | "true")) && domain_socket.is_none();
        // On its domain socket the agent serves only paths under its libprocess ID, such as `/slave(1)`.
        let process = optional("MESOS_SLAVE_PID").filter(|_| domain_socket.is_some());
        let name = process.as_deref().and_then(|process| process.split_once('@')).map_or("", |(name, _)| name);
        let endpoint = format!("{}://{address}/{name}", if secure { "https" } else { "http" }).parse()?;
        let path = |name| ssl(name).filter(|_| secure).map(PathBuf::from);
        let settings = Settings {
            auth: optional("MESOS_EXECUTOR_AUTHENTICATION_TOKEN").map(Auth::Bearer),
            // The agent made the token, and takes it back only at this address, which is on this machine.
            allow_plaintext: true,
            tls: tls::Files { ca: path("CA_FILE"), cert: path("CERT_FILE"), key: path("KEY_FILE") },
            local_server: secure.then(|| tls::LocalServer { ca_dir: path("CA_DIR") }),
            domain_socket,
            ..Settings::default()
        };
        Ok(Self { endpoint, settings })
    }

    pub fn uses_tls(&self) -> bool {
        self.settings.local_server.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn own_agent(variables: &[(&str, &str)]) -> OwnAgent {
        let variable = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
        OwnAgent::new("10.0.0.1:5051", variable).unwrap()
    }

    #[test]
    fn the_older_names_count_unless_a_current_one_is_set() {
        let older = [("SSL_ENABLED", "1"), ("SSL_CA_DIR", "/d"), ("SSL_CERT_FILE", "/old")];
        let agent = own_agent(&[&older[..], &[("LIBPROCESS_SSL_CERT_FILE", "/new")]].concat());
        assert_eq!(agent.endpoint, "https://10.0.0.1:5051".parse().unwrap());
        assert_eq!(agent.settings.tls.cert, Some("/new".into()));
        assert_eq!(agent.settings.local_server.unwrap().ca_dir, Some("/d".into()));
        assert!(!own_agent(&[&older[..], &[("LIBPROCESS_SSL_ENABLED", "false")]].concat()).uses_tls());
    }

    #[test]
    fn the_domain_socket_has_no_tls_and_needs_the_agents_name_in_the_path() {
        let socket = [("MESOS_DOMAIN_SOCKET", "/s"), ("MESOS_SLAVE_PID", "slave(1)@10.0.0.1:5051")];
        let agent = own_agent(&[&socket[..], &[("LIBPROCESS_SSL_ENABLED", "true")]].concat());
        assert_eq!(agent.endpoint.to_string(), "http://10.0.0.1:5051/slave(1)");
    }
}
