//! Headless Chromium, through WebDriver.

use std::fs;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use mesolet_integration::{Machine, Process, wait_for};
use serde_json::{Value, json};

const DRIVER: &str = "http://127.0.0.1:9515";

pub(super) const ENTER: &str = "\u{e007}";
pub(super) const ESCAPE: &str = "\u{e00c}";

pub(super) struct Browser {
    /// On the test's thread, which alone is in the machine's network.
    runtime: tokio::runtime::Runtime,
    client: reqwest::Client,
    session: String,
    _driver: Process,
}

impl Browser {
    /// The browser runs until the machine is removed.
    pub(super) fn start(machine: &Machine) -> Self {
        let driver = machine.spawn(machine.command("chromedriver").arg("--port=9515"));
        driver.wait_for_stdout("started successfully");
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let client = mesolet_daemon::http::client().build().unwrap();
        let mut browser = Self { runtime, client, session: String::new(), _driver: driver };
        // Chromium's sandbox does not work for root.
        let args = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--window-size=1360,900"];
        let capabilities = json!({"goog:chromeOptions": {"args": args}, "goog:loggingPrefs": {"browser": "WARNING"}});
        let session = browser.post("", json!({"capabilities": {"alwaysMatch": capabilities}}));
        browser.session = format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        let request = self.client.post(format!("{DRIVER}/session{}{path}", self.session)).json(&body);
        let mut reply: Value = self.runtime.block_on(async { request.send().await?.json().await }).unwrap();
        assert!(reply["value"]["error"].is_null(), "{path} {body}: {}", reply["value"]["message"]);
        reply["value"].take()
    }

    pub(super) fn open(&self, url: &str) {
        self.post("/url", json!({"url": url}));
    }

    #[track_caller]
    pub(super) fn eval(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({"script": format!("return ({expression})"), "args": []}))
    }

    #[track_caller]
    pub(super) fn wait_for(&self, expression: &str, expected: impl Into<Value>) {
        let expected = expected.into();
        wait_for(&format!("{expression} to be {expected}"), || match self.eval(expression) {
            value if value == expected => Ok(()),
            value => Err(value.to_string()),
        });
    }

    /// Waits until the element's text has all the words, and returns it.
    #[track_caller]
    pub(super) fn wait_for_text(&self, selector: &str, words: &[&str]) -> String {
        wait_for(&format!("{selector} to show {words:?}"), || {
            let text = self.eval(&format!("document.querySelector({selector:?})?.textContent ?? ''"));
            let text = text.as_str().unwrap().to_owned();
            if words.iter().all(|word| text.contains(word)) { Ok(text) } else { Err(text) }
        })
    }

    pub(super) fn press(&self, keys: &str) {
        let strokes = keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        self.post(
            "/actions",
            json!({"actions": [{"type": "key", "id": "keyboard", "actions": Vec::from_iter(strokes)}]}),
        );
    }

    pub(super) fn devtools(&self, command: &str, params: Value) -> Value {
        self.post("/goog/cdp/execute", json!({"cmd": command, "params": params}))
    }

    /// Since the last call: exceptions, failed requests, and what the content security policy has blocked.
    pub(super) fn console_warnings(&self) -> Value {
        self.post("/se/log", json!({"type": "browser"}))
    }

    /// In `target/tmp/dashboard`, for a person to look at.
    pub(super) fn screenshot(&self, name: &str) {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("dashboard");
        let image =
            BASE64_STANDARD.decode(self.devtools("Page.captureScreenshot", json!({}))["data"].as_str().unwrap());
        fs::create_dir_all(&folder)
            .and_then(|()| fs::write(folder.join(format!("{name}.png")), image.unwrap()))
            .unwrap();
    }
}
