//! The alert rules and the Grafana dashboard in `deploy/`, against what a scheduler serves.

use mesolet_integration::{Machine, http};
use serde_json::{Value, json};

use super::{LISTEN, start_scheduler};

const ALERTS: &str = include_str!("../../../../deploy/prometheus-alerts.yaml");
const GRAFANA: &str = include_str!("../../../../deploy/grafana-dashboard.json");

fn panel_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(GRAFANA).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    targets.map(|target| target["expr"].as_str().unwrap().replace("$__rate_interval", "5m")).collect()
}

/// Each metric in a query, with each `label="value"` that it is selected by, and each `label="` that it is grouped by.
fn selectors(query: &str) -> Vec<(&str, Vec<String>)> {
    let (mut found, mut grouped, mut rest) = (Vec::new(), Vec::new(), query);
    while let Some(start) = rest.find(|c: char| c.is_ascii_alphabetic() || c == '[') {
        rest = &rest[start..];
        let (word, after) =
            rest.split_at(rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(rest.len()));
        rest = after.trim_start();
        let mut enclosed = |end| {
            let (inside, after) = rest[1..].split_once(end).unwrap();
            rest = after;
            inside.split(',').map(str::trim).filter(|part| !part.starts_with("job"))
        };
        match word {
            "" => _ = enclosed(']'),
            "by" => grouped = enclosed(')').map(|label| format!("{label}=\"")).collect(),
            "and" | "sum" => {}
            _ if after.starts_with('(') => {}
            _ => {
                let matchers = after.starts_with('{').then(|| enclosed('}')).into_iter().flatten();
                let labels = matchers.flat_map(|matcher| {
                    let (label, values) = matcher.split_once('=').unwrap();
                    values.trim_matches(['~', '"']).split('|').map(move |value| format!("{label}=\"{value}\""))
                });
                found.push((word, labels.chain(grouped.drain(..)).collect()));
            }
        }
    }
    found
}

fn is_served(query: &str, served: &str) -> bool {
    let selectors = selectors(query);
    !selectors.is_empty()
        && selectors.iter().all(|(metric, labels)| {
            let series = Vec::from_iter(served.lines().filter(|line| line.split(['{', ' ']).next() == Some(metric)));
            !series.is_empty() && labels.iter().all(|label| series.iter().any(|line| line.contains(label)))
        })
}

#[test]
fn every_metric_and_label_in_the_alerts_and_panels_is_served_from_the_start() {
    let machine = &Machine::without_runtime();
    let mesos = machine.start_mesos(&[]);
    let _scheduler = start_scheduler(machine, mesos.master(), &[]);
    let served = http::get(LISTEN, "/metrics").unwrap().text();
    let alerts = Vec::from_iter(ALERTS.lines().filter_map(|line| Some(line.trim().strip_prefix("expr: ")?.to_owned())));
    assert_eq!(alerts.len(), ALERTS.matches("- alert:").count());
    let variable = GRAFANA.split_once("label_values(").unwrap().1.split(',').next().unwrap().to_owned();
    for query in alerts.into_iter().chain(panel_queries()).chain([variable]) {
        assert!(is_served(&query, &served), "{query} is not in\n{served}");
    }
    for wrong in [
        "mesolet_scheduler_leader and rate(mesolet_scheduler_offers[5m])",
        r#"mesolet_scheduler_tasks{job="a", state=~"TASK_RUNNING|TASK_NAPPING"}"#,
        "sum by (kind) (mesolet_scheduler_tasks)",
    ] {
        assert!(!is_served(wrong, &served), "{wrong}");
    }
}

#[test]
#[ignore = "make test-dashboard"]
fn prometheus_accepts_every_query_and_each_alert_fires_only_on_its_condition() {
    let machine = &Machine::without_runtime();
    let promtool = |args: &[&str]| machine.output(machine.command("promtool").args(args)).success();
    let records = panel_queries()
        .into_iter()
        .enumerate()
        .map(|(place, query)| json!({"record": format!("q{place}"), "expr": query}));
    machine.write("panels.yaml", json!({"groups": [{"name": "panels", "rules": Vec::from_iter(records)}]}).to_string());
    machine.write("alerts.yaml", ALERTS);
    promtool(&["check", "rules", "panels.yaml", "alerts.yaml"]);

    // A value a minute, for half an hour: when all is well, and when not.
    let series = [
        ("MesoletNoLeader", "leader{", "1x30", "0x30"),
        ("MesoletNotSubscribed", "subscribed{", "1x30", "0x30"),
        ("MesoletResubscribing", "subscriptions_total{", "1x20 2x10", "0+1x30"),
        ("MesoletCallsFail", r#"mesos_errors_total{kind="rejected","#, "0x27 1x3", "0+1x30"),
        ("MesoletPodsPending", "pending_pods{", "5x20 0 5x9", "1x30"),
        ("MesoletFalseStarts", "false_starts_total{", "0x22 1x8", "0+1x30"),
        ("MesoletTasksUnreachable", r#"tasks{state="TASK_UNREACHABLE","#, "0x28 1x2", "1x30"),
        ("MesoletPodRecordsPending", "pending_pod_records{", "0x28 1x2", "1x30"),
        ("MesoletOffersHeld", "held_offers{", "0x28 1x2", "1x30"),
        ("MesoletSchedulerBusy", "step_duration_seconds_sum{", "0+6x30", "0+55x30"),
    ];
    let case = |alert: Option<&str>| {
        let input = series.iter().filter(|_| alert != Some("MesoletAbsent")).map(|(own, name, healthy, unhealthy)| {
            let values = if alert == Some(own) { unhealthy } else { healthy };
            json!({"series": format!(r#"mesolet_scheduler_{name}job="j",instance="i"}}"#), "values": values})
        });
        let firing =
            Vec::from_iter(alert.map(|alert| json!({"labels": format!(r#"{{alertname="{alert}"}}"#), "value": 1})));
        let query = r#"count by (alertname) (ALERTS{alertstate="firing"})"#;
        let check = json!({"expr": query, "eval_time": "30m", "exp_samples": firing});
        json!({"interval": "1m", "input_series": Vec::from_iter(input), "promql_expr_test": [check]})
    };
    let tests = Vec::from_iter(series.iter().map(|it| Some(it.0)).chain([Some("MesoletAbsent"), None]).map(case));
    assert_eq!(tests.len(), ALERTS.matches("- alert:").count() + 1);
    machine.write("tests.yaml", json!({"rule_files": ["alerts.yaml"], "tests": tests}).to_string());
    promtool(&["test", "rules", "tests.yaml"]);
}
