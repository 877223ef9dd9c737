//! The cluster network, with the real kube-proxy.

pub(crate) mod cleanup;
pub(crate) mod load_balancers;
pub(crate) mod mesos_access;
pub(crate) mod modes;
mod ranges;
pub(crate) mod services;
mod standalone;
mod subnets;

use mesolet_integration::Machine;

#[track_caller]
fn sh(machine: &Machine, script: &str) -> String {
    machine.output(machine.command("sh").args(["-ec", script])).success().stdout
}

/// A script that answers each request on port 8080 with `name` and the client's address.
fn echo_server(name: &str) -> String {
    format!(
        r#"mkdir -p /tmp/cgi-bin; cd /tmp
           printf '#!/bin/sh\necho; echo {name} $REMOTE_ADDR\n' >cgi-bin/index.cgi; chmod +x cgi-bin/index.cgi
           exec httpd -f -p 0.0.0.0:8080"#
    )
}
