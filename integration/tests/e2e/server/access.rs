//! Authentication and authorization.

use mesolet_integration::{ControlPlane, Machine, wait_for};

use super::client::{self, Client};

pub(super) const ROUTES: [(&str, &str); 19] = [
    ("GET", "/healthz"),
    ("GET", "/healthz/ping"),
    ("GET", "/pods"),
    ("GET", "/runningpods/"),
    ("GET", "/spec"),
    ("GET", "/configz"),
    ("GET", "/logs/"),
    ("GET", "/containerLogs/default/busy/main"),
    ("POST", "/run/default/busy/main?cmd=true"),
    ("POST", "/exec/default/busy/main?command=true&output=1"),
    ("GET", "/attach/default/busy/main?output=1"),
    ("POST", "/portForward/default/busy"),
    ("GET", "/stats/summary?only_cpu_and_memory=true"),
    ("GET", "/metrics"),
    ("GET", "/metrics/resource"),
    ("GET", "/metrics/probes"),
    ("GET", "/metrics/cadvisor"),
    ("GET", "/metrics/slis"),
    ("GET", "/debug/pprof/profile?seconds=1"),
];

pub(super) fn check(machine: &Machine, plane: &ControlPlane, admin: &Client) {
    let (authority, token) = (plane.ca_file(), plane.kubectl(&["create", "token", "default"]));
    let account = Client::new(&authority, None, Some(token.trim()));
    let other_node =
        Client::with_certificate(plane, &plane.certificate_for("system:node:other", Some("system:nodes"), &[]));
    machine.check("every route needs credentials and permission", || {
        for (who, client, status) in [
            ("no one", &Client::new(&authority, None, None), 401),
            ("a false token", &Client::new(&authority, None, Some("false")), 401),
            ("an untrusted certificate", &Client::with_certificate(plane, &client::self_signed(machine, "admin")), 401),
            ("an account with no rights", &account, 403),
            ("another node", &other_node, 403),
        ] {
            for (method, path) in ROUTES.into_iter().chain([("GET", "/no/such/route"), ("DELETE", "/pods")]) {
                assert_eq!(client.send(method, path).0, status, "{who}: {method} {path}");
            }
        }
    });
    machine.check("a refusal has upstream's message", || {
        let refusal =
            "Forbidden (user=system:serviceaccount:default:default, verb=get, resource=nodes, subresource(s)=[log])\n";
        assert_eq!(account.get("/logs/").1, refusal);
    });

    machine.step("the account gets a role");
    plane.kubectl(&[
        "create",
        "clusterrole",
        "reader",
        "--verb=get",
        "--resource=nodes/metrics,nodes/proxy",
        "--resource-name=node1",
    ]);
    plane.kubectl(&[
        "create",
        "clusterrolebinding",
        "reader",
        "--clusterrole=reader",
        "--serviceaccount=default:default",
    ]);
    wait_for("the role to count", || account.get("/metrics").0 == 200);
    machine.check("a role opens only its own subresources", || {
        let statuses = ["/pods", "/stats/summary", "/logs/", "/exec/default/busy/main"].map(|path| account.get(path).0);
        assert_eq!(statuses, [200, 403, 403, 403]);
    });

    machine.check("cached decisions outlast the API server", || {
        let token = plane.kubectl(&["create", "token", "default"]);
        let account = Client::new(&plane.ca_file(), None, Some(token.trim()));
        assert_eq!([account.get("/metrics").0, admin.get("/metrics").0], [200, 200]);
        plane.kill_api_server();
        assert_eq!([account.get("/metrics").0, admin.get("/metrics").0], [200, 200]);
        let (status, why) = account.get("/logs/");
        assert!(status == 500 && why.contains("subjectaccessreviews"), "{status} {why}");
        assert_eq!(Client::new(&plane.ca_file(), None, Some("never seen")).get("/metrics").0, 401);
    });
}
