//! One JSON object a line, in which whatever is about a pod has both `pod` and `task`.
//!
//! The scheduler's lines name a task, whose ID holds its pod's name. The kubelet's name a pod, or come from within a
//! span that does, and it knows nothing of tasks: so the executor keeps a span with both open for each live task.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;
use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};

use mesolet_contract::TaskId;
use serde::Serialize;
use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

type Values = BTreeMap<&'static str, Value>;

pub(super) struct Lines<W> {
    output: W,
    /// The task of each pod, by the pod's name.
    tasks: Mutex<HashMap<Value, Value>>,
}

#[derive(Default)]
struct Fields(Values);

impl<W> Lines<W> {
    pub(super) fn to(output: W) -> Self {
        Self { output, tasks: Mutex::default() }
    }

    fn tasks(&self) -> MutexGuard<'_, HashMap<Value, Value>> {
        self.tasks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>, W: for<'a> MakeWriter<'a> + 'static> Layer<S> for Lines<W> {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        if let Some((pod, task)) = fields.0.get("pod").zip(fields.0.get("task")) {
            self.tasks().insert(pod.clone(), task.clone());
        }
        context.span(id).into_iter().for_each(|span| span.extensions_mut().insert(std::mem::take(&mut fields)));
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        let fields = context.span(&id).and_then(|span| span.extensions_mut().remove::<Fields>()).unwrap_or_default();
        let mut tasks = self.tasks();
        // A newer pod may already have taken the name.
        if let Some(pod) = fields.0.get("pod").filter(|pod| tasks.get(pod) == fields.0.get("task")) {
            tasks.remove(pod);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut fields = Fields::default();
        for span in context.event_scope(event).into_iter().flat_map(|scope| scope.from_root()) {
            fields.0.extend(span.extensions().get::<Fields>().into_iter().flat_map(|it| it.0.clone()));
        }
        event.record(&mut fields);
        let known = match (fields.0.get("pod"), fields.0.get("task").and_then(Value::as_str)) {
            (Some(pod), None) => self.tasks().get(pod).map(|task| ("task", task.clone())),
            (None, Some(task)) => task.parse::<TaskId>().ok().map(|task| ("pod", task.name().to_string().into())),
            _ => None,
        };
        fields.0.extend(known);
        // One write, since an executor's three processes share the file.
        _ = self.output.make_writer().write_all(line(*event.metadata().level(), fields.0).as_bytes());
    }
}

pub(super) fn line(level: Level, fields: Values) -> String {
    #[derive(Serialize)]
    struct Line {
        v: u32,
        time: String,
        level: String,
        #[serde(flatten)]
        fields: Values,
    }
    let mut line = Line { v: 1, time: String::new(), level: level.as_str().to_lowercase(), fields };
    _ = SystemTime.format_time(&mut Writer::new(&mut line.time));
    serde_json::to_string(&line).unwrap_or_default() + "\n"
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.0.insert(field.name(), format!("{value:?}").into());
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name(), value.into());
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.0.insert(field.name(), value.into());
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.0.insert(field.name(), value.into());
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0.insert(field.name(), value.into());
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tracing::{error_span, info};
    use tracing_subscriber::prelude::*;

    use super::*;

    #[test]
    fn a_line_about_a_pod_has_its_task_for_as_long_as_that_lives() {
        const TASK: &str = "default.web.uid.0000000a.v1";
        let file = tempfile::NamedTempFile::new().unwrap();
        tracing::subscriber::with_default(
            tracing_subscriber::registry().with(Lines::to(file.reopen().unwrap())),
            || {
                info!(task = TASK, healthy = true, "a \"quoted\"\nline");
                let (old, new) = (
                    error_span!("", pod = "default/web", task = "old"),
                    error_span!("", pod = "default/web", task = TASK),
                );
                drop(old);
                error_span!("", pod = "default/web").in_scope(|| info!("within"));
                drop(new);
                info!(pod = "default/web", "after");
                info!("about none");
            },
        );
        let text = std::fs::read_to_string(&file).unwrap();
        let lines = Vec::from_iter(text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
        let named = Value::from_iter(lines.iter().map(|line| json!([line["pod"], line["task"]])));
        assert_eq!(named, json!([["default/web", TASK], ["default/web", TASK], ["default/web", null], [null, null]]));
        assert_eq!(
            json!([lines[0]["level"], lines[0]["message"], lines[0]["healthy"]]),
            json!(["info", "a \"quoted\"\nline", true])
        );
    }
}
