//! Parses text into trees, within limits on size and depth. JSON is parsed as YAML.

use std::collections::BTreeMap;
use std::rc::Rc;

use base64::Engine;
use serde::de::IgnoredAny;
use serde_saphyr::granit_parser::{Event, Options, Parser, ScalarStyle, Tag};

use super::tree::{Entry, SyntaxError, SyntaxErrorKind, Value, YamlNode};
use super::{MAX_BYTES, MAX_DEPTH, MAX_VALUES, scalar};
use crate::problem::quoted;

/// The documents that are not empty.
pub(super) fn documents(text: &str) -> Result<Vec<YamlNode>, SyntaxError> {
    let mut builder = TreeBuilder::default();
    let mut lines_before = 0;
    for part in split_json(text).unwrap_or_else(|| vec![text]) {
        let mut options = Options::default();
        options.set_emit_comments(false);
        builder.anchors.clear();
        for event in Parser::new_from_str_with_options(part, options) {
            let (event, span) = event.map_err(|error| {
                let (line, column) = (lines_before + error.marker().line(), error.marker().col() + 1);
                // The parser reports the line of the plain scalar before the tab, which it read as continuing. Only its
                // message shows that a tab was the cause.
                let mut near = (1..).zip(text.lines()).skip(line.saturating_sub(1));
                let tabbed = near.find(|(_, text)| text.trim_start_matches(' ').starts_with('\t'));
                if let Some((line, _)) = tabbed.filter(|_| error.info().contains("tab")) {
                    return SyntaxErrorKind::TabIndent.at(line);
                }
                SyntaxErrorKind::Parser { column, message: error.info().to_string() }.at(line)
            })?;
            let line = lines_before + span.start.line();
            builder.handle_event(event, line).map_err(|kind| kind.at(line))?;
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

/// The size of what has been parsed, with each alias counted as its expansion.
#[derive(Clone, Copy, Default)]
struct ExpandedSize {
    values: usize,
    bytes: usize,
}

#[derive(Clone)]
struct CompletedNode {
    node: YamlNode,
    size: ExpandedSize,
    height: usize,
    /// For a key that YAML does not read as a string, such as `on`, the text as it was written.
    written: Option<Rc<str>>,
}

struct OpenCollection {
    line: usize,
    anchor: usize,
    is_map: bool,
    size_before: ExpandedSize,
    height: usize,
    children: Vec<(YamlNode, Option<Rc<str>>)>,
}

#[derive(Default)]
struct TreeBuilder {
    documents: Vec<YamlNode>,
    open: Vec<OpenCollection>,
    anchors: BTreeMap<usize, CompletedNode>,
    total: ExpandedSize,
}

impl TreeBuilder {
    fn handle_event(&mut self, event: Event, line: usize) -> Result<(), SyntaxErrorKind> {
        match event {
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                let size = ExpandedSize { values: 1, bytes: value.len() };
                self.add_size(size, 0)?;
                let is_plain = matches!(style, ScalarStyle::Plain { .. });
                let node = YamlNode { line, value: scalar_value(&value, is_plain, tag.as_deref())? };
                let written = (self.awaits_key() && node.text().is_none()).then(|| Rc::from(&*value));
                self.append(CompletedNode { node, size, height: 0, written }, anchor_id);
            }
            Event::Alias { anchor_id, .. } => {
                let completed = self.anchors.get(&anchor_id).ok_or(SyntaxErrorKind::RecursiveAlias)?.clone();
                self.add_size(completed.size, completed.height)?;
                self.append(completed, 0);
            }
            Event::SequenceStart { anchor_id, .. } => self.begin(line, anchor_id, false)?,
            Event::MappingStart { anchor_id, .. } => self.begin(line, anchor_id, true)?,
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => self.end()?,
            _ => {}
        }
        Ok(())
    }

    fn add_size(&mut self, size: ExpandedSize, height: usize) -> Result<(), SyntaxErrorKind> {
        self.total = ExpandedSize { values: self.total.values + size.values, bytes: self.total.bytes + size.bytes };
        if self.open.len() + height > MAX_DEPTH {
            Err(SyntaxErrorKind::TooDeep)
        } else if self.total.values > MAX_VALUES {
            Err(SyntaxErrorKind::TooManyValues)
        } else if self.total.bytes > MAX_BYTES {
            Err(SyntaxErrorKind::ExpansionTooLarge)
        } else {
            Ok(())
        }
    }

    fn awaits_key(&self) -> bool {
        self.open.last().is_some_and(|open| open.is_map && open.children.len() % 2 == 0)
    }

    fn begin(&mut self, line: usize, anchor: usize, is_map: bool) -> Result<(), SyntaxErrorKind> {
        if self.awaits_key() {
            return Err(SyntaxErrorKind::CollectionAsKey);
        }
        let size_before = self.total;
        self.add_size(ExpandedSize { values: 1, bytes: 0 }, 1)?;
        self.open.push(OpenCollection { line, anchor, is_map, size_before, height: 1, children: Vec::new() });
        Ok(())
    }

    fn end(&mut self) -> Result<(), SyntaxErrorKind> {
        let Some(OpenCollection { line, anchor, is_map, size_before, height, children }) = self.open.pop() else {
            return Ok(());
        };
        let value = match is_map {
            true => Value::Map(entries(&children)?.into()),
            false => Value::List(children.into_iter().map(|(node, _)| node).collect()),
        };
        let size = ExpandedSize {
            values: self.total.values - size_before.values,
            bytes: self.total.bytes - size_before.bytes,
        };
        self.append(CompletedNode { node: YamlNode { line, value }, size, height, written: None }, anchor);
        Ok(())
    }

    fn append(&mut self, completed: CompletedNode, anchor: usize) {
        if anchor != 0 {
            self.anchors.insert(anchor, completed.clone());
        }
        match self.open.last_mut() {
            Some(parent) => {
                parent.height = parent.height.max(completed.height + 1);
                parent.children.push((completed.node, completed.written));
            }
            None if matches!(completed.node.value, Value::Null) => {}
            None => self.documents.push(completed.node),
        }
    }
}

fn scalar_value(text: &str, is_plain: bool, tag: Option<&Tag>) -> Result<Value, SyntaxErrorKind> {
    match tag.map(|tag| tag.suffix_in_namespace("tag:yaml.org,2002:")) {
        None if is_plain => Ok(scalar::resolve(text)),
        Some(Some(name)) if matches!(&*name, "int" | "float" | "bool" | "null") => Ok(scalar::resolve(text)),
        Some(Some(name)) if name == "binary" => {
            let bytes = base64::engine::general_purpose::STANDARD.decode(text.replace(char::is_whitespace, ""));
            Ok(Value::Text(String::from_utf8_lossy(&bytes.map_err(|_| SyntaxErrorKind::InvalidBinary)?).into()))
        }
        _ => Ok(Value::Text(text.into())),
    }
}

/// As in kubectl, the last value of a key wins, even if it comes by a merge and the earlier one was written out.
fn entries(children: &[(YamlNode, Option<Rc<str>>)]) -> Result<Vec<Entry>, SyntaxErrorKind> {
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
                    entry.warning =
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
                return Err(SyntaxErrorKind::InvalidMerge { line: key.line });
            }
            sources.iter().rev().flat_map(YamlNode::entries).for_each(|entry| add(entry.clone(), true));
            continue;
        }
        let text: Rc<str> = match &key.value {
            Value::Text(text) => text.clone(),
            Value::Bool(value) => value.to_string().into(),
            Value::Int(value) => value.to_string().into(),
            Value::Float(value) => value.to_string().into(),
            _ => return Err(SyntaxErrorKind::InvalidKey { line: key.line }),
        };
        let warning = written.as_ref().filter(|written| **written != text).map(|written| {
            format!("YAML reads the key {written} as {}; put it in quotes to keep it", quoted(&text)).into()
        });
        add(Entry { key: text, line: key.line, node: node.clone(), warning }, false);
    }
    Ok(entries)
}
