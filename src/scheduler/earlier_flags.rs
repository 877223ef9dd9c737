//! The flags of the earlier Kubernetes-on-Mesos scheduler: translated where they mean the same, explained where not.

enum Now {
    Renamed(&'static str),
    /// It took a bare number in this unit.
    InUnit(&'static str, &'static str),
    Roles,
    User,
    Retired(&'static str),
}

const EMBEDDED: &str = "the executor is this program; see --executor-path and --proxy-path";
const FROM_MESOS: &str = "the scheduler reconciles by itself, after each subscription and then regularly";
const LOGS: &str = "an executor logs to its sandbox, which Mesos rotates; kube-proxy's log is rotated there too";
const ELECTION: &str = "schedulers always elect a leader; see --leader-elect-lease-duration";
const BACKOFF: &str = "a pending pod is tried again whenever something that it waits for changes";

const FLAGS: &[(&str, Now)] = &[
    ("mesos-master", Now::Renamed("master")),
    ("mesos-authentication-principal", Now::Renamed("principal")),
    ("mesos-authentication-secret-file", Now::Renamed("secret-file")),
    ("mesos-executor-cpus", Now::Renamed("executor-cpus")),
    ("mesos-executor-mem", Now::InUnit("executor-memory", "Mi")),
    ("mesos-framework-roles", Now::Roles),
    ("mesos-role", Now::Roles),
    ("mesos-user", Now::User),
    ("failover-timeout", Now::InUnit("failover-timeout", "s")),
    ("static-pods-config", Now::Renamed("static-pods")),
    ("default-container-cpu-limit", Now::Renamed("default-cpu")),
    ("default-container-mem-limit", Now::InUnit("default-memory", "Mi")),
    ("executor-run-proxy", Now::Renamed("run-proxy")),
    ("contain-pod-resources", Now::Renamed("contain-pods")),
    ("api-servers", Now::Retired("name the API server and its credentials with --kubeconfig")),
    ("auth-path", Now::Retired("name the API server and its credentials with --kubeconfig")),
    ("etcd-servers", Now::Retired("the framework's ID is kept through the API server; give --kubeconfig")),
    ("etcd-config", Now::Retired("the framework's ID is kept through the API server; give --kubeconfig")),
    ("address", Now::Retired("give --listen for operators, and --fetch-listen for agents")),
    ("port", Now::Retired("give --listen for operators, and --fetch-listen for agents")),
    ("advertised-address", Now::Retired("give --fetch-advertise")),
    ("service-address", Now::Retired("the scheduler makes no Service for itself; see --listen")),
    ("driver-port", Now::Retired("the scheduler dials the master, and needs no port for it")),
    ("scheduler-config", Now::Retired("put any flag in the YAML file of --settings")),
    ("mesos-authentication-provider", Now::Retired("the HTTP API takes --principal and --secret-file")),
    ("mesos-default-pod-roles", Now::Retired("annotate the pod with k8s.mesosphere.io/roles")),
    ("mesos-cgroup-prefix", Now::Retired("pods live beside Mesos's cgroups; see --cgroup-root")),
    ("checkpoint", Now::Retired("the framework always checkpoints; leave it out")),
    ("account-for-pod-resources", Now::Retired("Mesos always accounts for pods; leave it out")),
    ("km-path", Now::Retired(EMBEDDED)),
    ("ha", Now::Retired(ELECTION)),
    ("ha-domain", Now::Retired(ELECTION)),
    ("graceful", Now::Retired(ELECTION)),
    ("reconcile-interval", Now::Retired(FROM_MESOS)),
    ("reconcile-cooldown", Now::Retired(FROM_MESOS)),
    ("initial-pod-backoff", Now::Retired(BACKOFF)),
    ("max-pod-backoff", Now::Retired(BACKOFF)),
    ("executor-logv", Now::Retired("give --log-level, and --proxy-logv for kube-proxy")),
    ("minion-max-log-size", Now::Retired(LOGS)),
    ("minion-max-log-age", Now::Retired(LOGS)),
    ("minion-max-log-backups", Now::Retired(LOGS)),
];

pub(super) fn is_known(name: &str) -> bool {
    FLAGS.iter().any(|(earlier, _)| *earlier == name)
}

/// Today's name and value for a flag of either time. The error is advice for whoever gave it.
pub(super) fn translate(name: &str, value: &str) -> Result<(String, String), String> {
    let flag = |name: &str, value: &str| Ok((name.to_owned(), value.to_owned()));
    match FLAGS.iter().find(|(earlier, _)| *earlier == name).map(|(_, now)| now) {
        None => flag(name, value),
        Some(Now::Renamed(name)) => flag(name, value),
        Some(Now::InUnit(name, unit)) if value.parse::<f64>().is_ok() => flag(name, &format!("{value}{unit}")),
        Some(Now::InUnit(name, _)) => flag(name, value),
        Some(Now::Roles) => match *Vec::from_iter(value.split(',').map(str::trim).filter(|role| *role != "*")) {
            [] => flag("role", "*"),
            [role] => flag("role", role),
            _ => Err(format!("--{name} may name one role besides *; run a scheduler for each role")),
        },
        Some(Now::User) if value == "root" => flag("mesos-user", value),
        Some(Now::User) => {
            Err("--mesos-user must be root: an executor makes cgroups and mounts. Pods choose their own user".into())
        }
        Some(Now::Retired(advice)) => Err(format!("--{name} no longer applies: {advice}")),
    }
}
