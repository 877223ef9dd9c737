//! From text to trees, within limits. JSON is read as the YAML that it is.

use std::collections::BTreeMap;
use std::rc::Rc;

use base64::Engine;
use serde::de::IgnoredAny;
use serde_saphyr::granit_parser::{Event, Options, Parser, ScalarStyle, Tag};

use super::tree::{Entry, Node, SyntaxError, Value};
use super::{MAX_BYTES, MAX_DEPTH, MAX_VALUES, scalar};
use crate::problem::quoted;

/// The documents that are not empty.
pub(super) fn documents(text: &str) -> Result<Vec<Node>, SyntaxError> {
    let mut builder = Builder::default();
    let mut lines_before = 0;
    for part in split_json(text).unwrap_or_else(|| vec![text]) {
        let mut options = Options::default();
        options.set_emit_comments(false);
        builder.anchors.clear();
        for event in Parser::new_from_str_with_options(part, options) {
            let (event, span) = event.map_err(|error| {
                let (line, column) = (lines_before + error.marker().line(), error.marker().col() + 1);
                // The parser blames the plain value before the tab, which it took to be going on.
                let mut near = (1..).zip(text.lines()).skip(line.saturating_sub(1));
                let tabbed = near.find(|(_, text)| text.trim_start_matches(' ').starts_with('\t'));
                if let Some((line, _)) = tabbed.filter(|_| error.info().contains("tab")) {
                    return SyntaxError::at(line, "not valid YAML: indent with spaces, not tabs".to_owned());
                }
                SyntaxError::at(line, format!("not valid YAML or JSON at column {column}: {}", error.info()))
            })?;
            let line = lines_before + span.start.line();
            builder.take(event, line).map_err(|cause| SyntaxError::at(line, cause))?;
        }
        lines_before += part.matches('\n').count();
    }
    Ok(builder.documents)
}

/// JSON objects may follow one another with no `---`, as `jq` prints them.
fn split_json(text: &str) -> Option<Vec<&str>> {
    if !text.trim_start().starts_with('{') {
        return None;
    }
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let (mut parts, mut start) = (Vec::new(), 0);
    while let Some(value) = stream.next() {
        value.ok()?;
        parts.push(&text[start..stream.byte_offset()]);
        start = stream.byte_offset();
    }
    Some(parts)
}

/// What has been read, counting an alias as all that it stands for.
#[derive(Clone, Copy, Default)]
struct Size {
    values: usize,
    bytes: usize,
}

#[derive(Clone)]
struct Built {
    node: Node,
    size: Size,
    height: usize,
    /// The text of a scalar that was read as something else.
    written: Option<Rc<str>>,
}

struct Open {
    line: usize,
    anchor: usize,
    is_map: bool,
    size_before: Size,
    height: usize,
    children: Vec<(Node, Option<Rc<str>>)>,
}

#[derive(Default)]
struct Builder {
    documents: Vec<Node>,
    open: Vec<Open>,
    anchors: BTreeMap<usize, Built>,
    total: Size,
}

impl Builder {
    fn take(&mut self, event: Event, line: usize) -> Result<(), String> {
        match event {
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                let size = Size { values: 1, bytes: value.len() };
                self.count(size, 0)?;
                let node =
                    Node { line, value: typed(&value, matches!(style, ScalarStyle::Plain { .. }), tag.as_deref())? };
                let written = (self.awaits_key() && node.text().is_none()).then(|| Rc::from(&*value));
                self.place(Built { node, size, height: 0, written }, anchor_id);
            }
            Event::Alias { anchor_id, .. } => {
                let built = self.anchors.get(&anchor_id).ok_or("an alias may not be inside its own anchor")?.clone();
                self.count(built.size, built.height)?;
                self.place(built, 0);
            }
            Event::SequenceStart { anchor_id, .. } => self.begin(line, anchor_id, false)?,
            Event::MappingStart { anchor_id, .. } => self.begin(line, anchor_id, true)?,
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => self.end()?,
            _ => {}
        }
        Ok(())
    }

    fn count(&mut self, size: Size, height: usize) -> Result<(), String> {
        self.total = Size { values: self.total.values + size.values, bytes: self.total.bytes + size.bytes };
        if self.open.len() + height > MAX_DEPTH {
            Err(format!("is nested deeper than the limit of {MAX_DEPTH} levels"))
        } else if self.total.values > MAX_VALUES {
            Err(format!("has more than the limit of {MAX_VALUES} values, with its aliases expanded"))
        } else if self.total.bytes > MAX_BYTES {
            Err(format!("is larger than the limit of {} MiB, with its aliases expanded", MAX_BYTES >> 20))
        } else {
            Ok(())
        }
    }

    fn awaits_key(&self) -> bool {
        self.open.last().is_some_and(|open| open.is_map && open.children.len() % 2 == 0)
    }

    fn begin(&mut self, line: usize, anchor: usize, is_map: bool) -> Result<(), String> {
        if self.awaits_key() {
            return Err("a key must be text; if this is a template's {{ placeholder }}, render it first".to_owned());
        }
        let size_before = self.total;
        self.count(Size { values: 1, bytes: 0 }, 1)?;
        self.open.push(Open { line, anchor, is_map, size_before, height: 1, children: Vec::new() });
        Ok(())
    }

    fn end(&mut self) -> Result<(), String> {
        let Some(Open { line, anchor, is_map, size_before, height, children }) = self.open.pop() else { return Ok(()) };
        let value = match is_map {
            true => Value::Map(entries(&children)?.into()),
            false => Value::List(children.into_iter().map(|(node, _)| node).collect()),
        };
        let size = Size { values: self.total.values - size_before.values, bytes: self.total.bytes - size_before.bytes };
        self.place(Built { node: Node { line, value }, size, height, written: None }, anchor);
        Ok(())
    }

    fn place(&mut self, built: Built, anchor: usize) {
        if anchor != 0 {
            self.anchors.insert(anchor, built.clone());
        }
        match self.open.last_mut() {
            Some(parent) => {
                parent.height = parent.height.max(built.height + 1);
                parent.children.push((built.node, built.written));
            }
            None if matches!(built.node.value, Value::Null) => {}
            None => self.documents.push(built.node),
        }
    }
}

fn typed(text: &str, is_plain: bool, tag: Option<&Tag>) -> Result<Value, String> {
    match tag.map(|tag| tag.suffix_in_namespace("tag:yaml.org,2002:")) {
        None if is_plain => Ok(scalar::resolve(text)),
        Some(Some(name)) if matches!(&*name, "int" | "float" | "bool" | "null") => Ok(scalar::resolve(text)),
        Some(Some(name)) if name == "binary" => {
            let bytes = base64::engine::general_purpose::STANDARD.decode(text.replace(char::is_whitespace, ""));
            Ok(Value::Text(String::from_utf8_lossy(&bytes.map_err(|_| "!!binary needs base64")?).into()))
        }
        _ => Ok(Value::Text(text.into())),
    }
}

/// As in kubectl, the last value of a key wins, even if it comes by a merge and the earlier one was written out.
fn entries(children: &[(Node, Option<Rc<str>>)]) -> Result<Vec<Entry>, String> {
    let mut entries: Vec<Entry> = Vec::new();
    let mut known: BTreeMap<Rc<str>, (usize, bool)> = BTreeMap::new();
    let mut add = |mut entry: Entry, is_merged: bool| {
        let position = known.get(&entry.key).map_or(entries.len(), |(position, _)| *position);
        match known.insert(entry.key.clone(), (position, is_merged)) {
            None => entries.push(entry),
            Some((_, was_merged)) => {
                if !was_merged {
                    let how = match &*entry.key {
                        _ if is_merged => "by the later `<<`; put the merge first",
                        "apiVersion" | "kind" => "by this one; is a `---` missing between two objects?",
                        _ => "by this one",
                    };
                    entry.surprise =
                        Some(format!("the value on line {} is replaced {how}", entries[position].line).into());
                }
                entries[position] = entry;
            }
        }
    };
    for [(key, written), (node, _)] in children.as_chunks().0 {
        if key.text() == Some("<<") {
            let sources = if let Value::List(items) = &node.value { &items[..] } else { std::slice::from_ref(node) };
            if !sources.iter().all(|source| matches!(source.value, Value::Map(_))) {
                return Err(format!("the `<<` on line {} needs a mapping, or a list of mappings", key.line));
            }
            sources.iter().rev().flat_map(Node::entries).for_each(|entry| add(entry.clone(), true));
            continue;
        }
        let text: Rc<str> = match &key.value {
            Value::Text(text) => text.clone(),
            Value::Bool(value) => value.to_string().into(),
            Value::Int(value) => value.to_string().into(),
            Value::Float(value) => value.to_string().into(),
            _ => return Err(format!("the key on line {} must be text; put it in quotes", key.line)),
        };
        let surprise = written.as_ref().filter(|written| **written != text).map(|written| {
            format!("YAML reads the key {written} as {}; put it in quotes to keep it", quoted(&text)).into()
        });
        add(Entry { key: text, line: key.line, node: node.clone(), surprise }, false);
    }
    Ok(entries)
}
