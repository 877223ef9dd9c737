//! The dashboard of a real scheduler, in a real browser.

use mesolet_integration::{Machine, Runtime, http, pod};
use serde_json::{Value, json};

use super::browser::{Browser, ENTER, ESCAPE};
use super::{LISTEN, start_scheduler};

const MARKUP: &str = "<img src=x class=injected onerror=window.injected=1><script>window.injected=1</script></td>&amp;";
const SECRET: &str = "value-of-a-variable";
const FOCUSED: &str = "document.activeElement.dataset.key ?? document.activeElement.id";

#[test]
#[ignore = "make test-dashboard"]
fn the_dashboard_works_in_a_browser() {
    let machine = &Machine::start(Runtime::Docker);
    let mesos = machine.start_mesos(&["--resources=cpus:2;mem:2048", "--hostname=node1"]);
    let name = format!("--framework-name={MARKUP}");
    let scheduler = start_scheduler(machine, mesos.master(), &[&name]);
    let browser = Browser::start(machine);
    browser.open(&format!("http://{LISTEN}/"));
    browser.wait_for_text("#table", &["The scheduler has no pods."]);

    let add =
        |pod: Value| machine.write(format!("pods/{}.yaml", pod["metadata"]["name"].as_str().unwrap()), pod.to_string());
    let mut refused = pod("refused", json!({"containers": [{}]}));
    refused["metadata"]["annotations"] = json!({"k8s.mesosphere.io/roles": MARKUP});
    add(refused);
    add(pod("web", json!({"containers": [{"env": [{"name": "TOKEN", "value": SECRET}]}]})));
    add(pod("broken", json!({"containers": [{"image": MARKUP}]})));
    browser.wait_for_text("#groups", &["failing1", "pending1", "running1"]);

    machine.step("a pod opens by keyboard");
    a_pod_opens_by_keyboard(&browser, &mesos.query("GET_TASKS"));
    machine.step("markup is shown as text");
    markup_stays_text(&browser);
    machine.step("the theme follows the system, and a key");
    themes_follow_the_system_and_a_key(&browser);
    machine.step("ten thousand pods are paged and searched");
    ten_thousand_pods(machine, &browser);
    machine.check("nothing is loaded from another origin, and the console is empty", || {
        let elsewhere =
            "performance.getEntriesByType('resource').filter(it => !it.name.startsWith(location.origin + '/')).length";
        assert_eq!((browser.eval(elsewhere), browser.console_warnings()), (json!(0), json!([])));
    });
    machine.step("every string may be markup");
    every_string_may_be_markup(&browser);

    machine.step("the page reports a dead scheduler, and works behind a password");
    drop(scheduler);
    browser.wait_for_text("#problem", &["does not answer"]);
    mesolet_daemon::tree::remove(&machine.dir().join("pods")).unwrap();
    machine.write("password", "a-long-enough-password");
    let _scheduler =
        start_scheduler(machine, mesos.master(), &["--listen=0.0.0.0:10251", "--listen-password-file=password"]);
    browser.open(&format!("http://me:a-long-enough-password@{LISTEN}/#list=agents"));
    browser.wait_for_text("#table", &["node1", "active"]);
}

fn a_pod_opens_by_keyboard(browser: &Browser, tasks: &Value) {
    browser.press("jjjk");
    assert_eq!(browser.eval(FOCUSED), "default/refused");
    browser.press(&format!("j{ENTER}"));
    browser.wait_for_text("#detail[open]", &["it runs on node1", "waiting for an offer", "becoming ready", "Launched"]);
    browser.screenshot("pod");
    let task = tasks["tasks"].as_array().unwrap().iter().find(|task| task["name"] == "web.default").unwrap();
    let [agent, framework, executor] =
        ["agent_id", "framework_id", "executor_id"].map(|id| task[id]["value"].as_str().unwrap());
    let link = browser.eval("document.querySelector('#detail a.outside').href");
    let path = format!(":5050/#/agents/{agent}/frameworks/{framework}/executors/{executor}/browse");
    assert!(link.as_str().unwrap().ends_with(&path), "{link}");
    for path in ["/api/v1/pods/default/web", "/api/v1/search/pods", "/api/v1/status", "/api/v1/state"] {
        assert!(!http::get(LISTEN, path).and_then(http::Reply::ok).unwrap().text().contains(SECRET), "{path}");
    }
    browser.press(ESCAPE);
    browser.wait_for("location.hash.includes('pod=')", false);
    assert_eq!(browser.eval(FOCUSED), "default/web");

    browser.press("3");
    browser.wait_for("document.querySelector('td.share .bar')?.ariaLabel", "mesolet 0.3, other frameworks 0, free 1.7");
    browser.screenshot("agents");
    assert_eq!(browser.eval("document.querySelectorAll('.chart:has(.some)').length"), 2);
}

fn assert_nothing_injected(browser: &Browser) {
    let injected =
        "[window.injected ?? 0, document.querySelectorAll('.injected, body script, a[href^=javascript]').length]";
    assert_eq!(browser.eval(injected), json!([0, 0]));
    assert_eq!(browser.eval("document.documentElement.scrollWidth <= innerWidth"), true, "long text widens the page");
}

fn markup_stays_text(browser: &Browser) {
    browser.wait_for_text("#identity", &[MARKUP]);
    browser.press("2");
    browser.wait_for_text("#table", &["Reason and fix", MARKUP]);
    browser.press("1");
    browser.wait_for_text("#table", &["Restarts", MARKUP]);
    browser.eval("document.querySelector('a.row').click()");
    browser.wait_for_text("#detail[open]", &[MARKUP]);
    browser.screenshot("markup");
    assert_nothing_injected(browser);
    browser.press(ESCAPE);
    browser.wait_for("location.hash.includes('pod=')", false);
}

/// No scheduler takes a pod or a node with such a name, so the names are put into its answers.
fn every_string_may_be_markup(browser: &Browser) {
    let markup = json!(MARKUP);
    browser.eval(&format!(
        "Response.prototype.json = async function () {{
            const addMarkup = (key, value) => key == 'mesosUi' ? 'javascript:window.injected=1' : value + {markup};
            return JSON.parse(await this.text(), (key, value) => typeof value == 'string' ? addMarkup(key, value) : value);
        }}, 0"
    ));
    for (place, selector) in
        [("list=agents", "th.share"), ("list=pending", "th.cause"), ("q=web&pod=default/web", "#detail[open] ol")]
    {
        browser.eval(&format!("location.hash = {place:?}"));
        browser.wait_for(&format!("document.querySelector({selector:?}) != null"), true);
        browser.wait_for_text("a.row", &[MARKUP]);
        assert_nothing_injected(browser);
    }
    browser.wait_for_text("#detail-name", &[&format!("web{MARKUP}")]);
    assert_eq!(browser.console_warnings(), json!([]));
}

fn themes_follow_the_system_and_a_key(browser: &Browser) {
    let is_dark = "parseInt(getComputedStyle(document.body).backgroundColor.slice(4)) < 128";
    let prefer = |scheme| {
        browser.devtools(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        )
    };
    prefer("dark");
    browser.wait_for(is_dark, true);
    browser.screenshot("dark");
    prefer("light");
    browser.wait_for(is_dark, false);
    browser.press("t");
    browser.open("about:blank");
    browser.open(&format!("http://{LISTEN}/"));
    browser.wait_for(is_dark, true);
    browser.press("t");
    browser.wait_for(is_dark, false);
}

fn ten_thousand_pods(machine: &Machine, browser: &Browser) {
    let spec = json!({"containers": [{"resources": {"requests": {"cpu": "64"}}}]});
    // A debug build reads manifests slowly, so each thousand has a wait of its own.
    for file in 0..10 {
        let pods = (0..1000).map(|number| pod(&format!("many-{file}{number:03}"), spec.clone()).to_string());
        machine.write(format!("pods/many-{file}.yaml"), Vec::from_iter(pods).join("\n---\n"));
        browser.wait_for_text("#pager", &[&format!("1–50 of {},003", file + 1)]);
    }
    browser.press("2");
    browser.wait_for_text("#groups", &["too-large10,000"]);
    browser.press("]");
    browser.wait_for_text("#pager", &["51–100 of 10,001"]);
    assert_eq!(browser.eval("document.querySelectorAll('tbody tr').length"), 50);
    browser.screenshot("many");
    browser.press("/MANY-987 too-large");
    browser.wait_for_text("#pager", &["1–10 of 10"]);
    browser.press(&format!("{ENTER}j"));
    assert_eq!(browser.eval(FOCUSED), "default/many-9871");

    // The focus keeps to its pod when a row comes before it.
    machine.write("pods/early.yaml", pod("early-many-987", spec).to_string());
    browser.wait_for_text("#pager", &["1–11 of 11"]);
    assert_eq!(browser.eval(FOCUSED), "default/many-9871");
    browser.press(&format!("/{ESCAPE}"));
    browser.wait_for_text("#pager", &["1–50 of 10,002"]);
}
