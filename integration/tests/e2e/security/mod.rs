//! Whom mesolet trusts by default: its ports, what agents fetch, nodes' certificates, and the framework's secret.

mod certificates;
mod credentials;
mod fetch;
mod ports;
