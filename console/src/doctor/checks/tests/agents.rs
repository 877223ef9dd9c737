//! An agent's settings, and what each release of Mesos lacks.

use super::*;

const LIMITED: &str = "isolation=linux/capabilities bounding_capabilities=";

#[test]
#[rustfmt::skip]
fn each_fault_of_an_agent_is_one_finding() {
    assert_cases(ClusterFixture::healthy, ClusterFixture::report, &[
        (|it| it.agent().active = false, "agent", Warning, "REACTIVATE_AGENT"),
        (|it| it.agent().version = "1.9.0".into(), "agent", Warning, "drained while it runs nothing"),
        (|it| it.agent().version = "1.8.1".into(), "agent", Warning, "cannot drain"),
        (|it| it.agent().flags = Err(error("no")), "agent", Warning, "certificates"),
        (|it| it.agent().flags = Err(refusal(401)), "agent", Unknown, "--agent-token-file"),
        (|it| it.agent_flags("containerizers=docker"), "agent", Failure, "--containerizers"),
        (|it| it.agent_flags(&format!("{LIMITED}{{}}")), "agent", Failure, "SYS_ADMIN"),
        (|it| it.agent_flags(&format!(r#"{LIMITED}{{"capabilities":["SYS_ADMIN"]}}"#)), "agent", Warning, "NET_ADMIN"),
        (|it| it.agent_flags("isolation=linux/seccomp seccomp_profile_name=p.json"), "agent", Unknown, "p.json"),
        (|it| it.agent_flags("isolation=network/port_mapping"), "agent", Warning, "Services"),
        (|it| it.agent_flags("recover=cleanup"), "agent", Warning, "reconnect"),
        (|it| it.agent_flags("isolation=cgroups/cpu cgroups_enable_cfs=true"), "agent", Warning, "--contain-pods"),
        (|it| { it.agent_flags("isolation=cgroups/all cleanup_log_files=0"); it.resources("cpus:101;mem:1") },
            "agent", Warning, "100 cpus"),
        (|it| it.agent_flags("isolation=disk/xfs enforce_container_disk_quota=true xfs_kill_containers=true"),
            "agent", Warning, "--xfs_kill_containers"),
        (|it| it.agent_flags("authenticate_http_readwrite=true"), "agent", Warning, "--authenticate_http_executors"),
        (|it| it.agent().refuses_plain_executors = true, "agent-tls", Failure, "LIBPROCESS_SSL_ENABLED"),
        (|it| { it.agent().refuses_plain_executors = true; it.agent_flags("hooks=h") }, "agent-tls", Unknown, "--hooks"),
        (|it| it.agent().region = Some("far".into()), "role", Warning, "--use-remote-agents"),
        (|it| it.agent_flags("executor_reregistration_timeout=2secs"), "agent-timeouts", Warning, "=15secs\""),
        (|it| it.agent_flags("executor_registration_timeout=10secs"), "agent-timeouts", Warning, "=1mins or more"),
        (|it| it.agent_flags("recovery_timeout=1mins"), "agent-timeouts", Warning, "is 1mins"),
        (|it| it.agent().skew = Some(300), "clock", Failure, "300 s ahead"),
    ]);
}

#[test]
fn harmless_settings_of_an_agent_give_no_finding() {
    let harmless: [fn(&mut ClusterFixture); 5] = [
        |it| it.agent_flags("isolation=posix/cpu cgroups_enable_cfs=true"),
        |it| it.agent_flags("authenticate_http_readwrite=true http_authenticators=basic,jwt jwt_secret_key=k"),
        |it| (it.agent().region, it.options.use_remote_agents) = (Some("far".into()), true),
        |it| it.agent().version = "1.10.0".into(),
        |it| {
            it.agent_flags("isolation=cgroups/cpu");
            it.resources("cpus:128;mem:1");
        },
    ];
    for change in harmless {
        let mut cluster = ClusterFixture::healthy();
        change(&mut cluster);
        assert_eq!(faults(cluster.report()), []);
    }
}

#[test]
fn the_role_is_not_blamed_when_every_agent_is_inactive() {
    let mut cluster = ClusterFixture::healthy();
    cluster.master().agents.iter_mut().for_each(|agent| agent.active = false);
    let found = Vec::from_iter(faults(cluster.report()).into_iter().map(|it| (it.check, it.status)));
    assert_eq!(found, [("agent".to_owned(), Failure), ("agent".to_owned(), Warning)]);
}

#[test]
fn a_master_is_named_with_what_it_lacks() {
    let said = |version: &str, flags: &str| {
        let mut cluster = ClusterFixture::healthy();
        cluster.master().version = version.into();
        cluster.master_flags(flags);
        let findings = cluster.report().findings.into_iter().filter(|it| it.check == "master");
        Vec::from_iter(findings.map(|it| it.message)).join("; ")
    };
    assert_eq!(said("1.11.0", ""), "Mesos 1.11.0");
    assert_eq!(said("1.11.0", "cleanup_log_files=0"), "Clusterd (Mesos 1.11.0)");
    assert!(said("1.10.0", "").contains("no offer constraints") && !said("1.10.0", "").contains("REACTIVATE_AGENT"));
    assert!(said("1.9.0", "").contains("no offer constraints") && said("1.9.0", "").contains("REACTIVATE_AGENT"));
}

#[test]
fn clusterd_may_be_on_cgroup_v2() {
    let mut node = NodeFixture::healthy();
    node.observed.cgroups.v2 = true;
    let agent = node.observed.agent.iter_mut().flatten().next().unwrap();
    agent.flags.as_mut().unwrap().extend(flags("cleanup_log_files=0"));
    assert_eq!(faults(node.report()), []);
}
