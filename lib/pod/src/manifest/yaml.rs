//! Parses a file's bytes into trees, within limits on size and depth. JSON is parsed as YAML.

use std::collections::BTreeMap;
use std::rc::Rc;

use base64::Engine;
use serde::de::IgnoredAny;
use serde_saphyr::granit_parser::{Event, Options, Parser, ScalarStyle, Tag};

use super::tree::{Entry, SyntaxError, SyntaxErrorKind, Value, YamlNode};
use super::{MAX_BYTES, MAX_DEPTH, MAX_VALUES};
use crate::problem::quoted;

/// The documents that are not empty.
pub(super) fn documents(bytes: &[u8]) -> Result<Vec<YamlNode>, SyntaxError> {
    let text = &*decode_text(bytes)?;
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
        let Some(open) = self.open.pop() else { return Ok(()) };
        let OpenCollection { line, anchor, is_map, size_before: before, height, children } = open;
        let value = match is_map {
            true => Value::Map(entries(&children)?.into()),
            false => Value::List(children.into_iter().map(|(node, _)| node).collect()),
        };
        let size = ExpandedSize { values: self.total.values - before.values, bytes: self.total.bytes - before.bytes };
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
        None if is_plain => Ok(plain_scalar(text)),
        Some(Some(name)) if matches!(&*name, "int" | "float" | "bool" | "null") => Ok(plain_scalar(text)),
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

/// What an unquoted scalar means to kubectl, which reads YAML 1.1.
fn plain_scalar(text: &str) -> Value {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => Value::Bool(true),
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => Value::Bool(false),
        _ => number(text).unwrap_or_else(|| Value::Text(text.into())),
    }
}

fn number(text: &str) -> Option<Value> {
    if !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) {
        return None;
    }
    let text = text.replace('_', "").to_ascii_lowercase();
    if let Some(integer) = integer(&text) {
        return Some(Value::Int(integer));
    }
    // Rust also reads `-inf` and `+nan`, which are text here.
    let float = text.parse::<f64>().ok().filter(|float| float.is_finite())?;
    // kubectl sends JSON, in which 80.0 is written 80.
    let is_whole = float.fract() == 0.0 && float.abs() < i64::MAX as f64;
    Some(if is_whole { Value::Int(float as i64) } else { Value::Float(float) })
}

fn integer(text: &str) -> Option<i64> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let prefixed = [("0x", 16), ("0b", 2), ("0o", 8), ("0", 8)]
        .into_iter()
        .find_map(|(prefix, radix)| Some((unsigned.strip_prefix(prefix).filter(|digits| !digits.is_empty())?, radix)));
    let (digits, radix) = prefixed.unwrap_or((unsigned, 10));
    let magnitude = i64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with(['+', '-']))?;
    Some(if text.starts_with('-') { -magnitude } else { magnitude })
}

/// Takes UTF-8, and UTF-16 as Windows PowerShell writes it.
fn decode_text(bytes: &[u8]) -> Result<String, SyntaxError> {
    if bytes.len() > MAX_BYTES {
        return Err(SyntaxError { line: None, kind: SyntaxErrorKind::FileTooLarge });
    }
    let not_utf8 = |error: std::str::Utf8Error| SyntaxErrorKind::InvalidUtf8.at(line_at(bytes, error.valid_up_to()));
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(bytes, u16::from_be_bytes)?,
        _ => str::from_utf8(bytes).map_err(not_utf8)?.to_owned(),
    };
    if let Some(position) = text.find('\0') {
        return Err(SyntaxErrorKind::ZeroByte.at(line_at(text.as_bytes(), position)));
    }
    // Files that were joined with `cat` each bring a byte-order mark.
    Ok(text.trim_start_matches('\u{feff}').replace("\n\u{feff}", "\n"))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, SyntaxError> {
    let (pairs, rest) = bytes.as_chunks();
    let units: Vec<_> = pairs.iter().copied().map(unit).collect();
    let text = String::from_utf16(&units).ok().filter(|_| rest.is_empty());
    text.ok_or(SyntaxError { line: None, kind: SyntaxErrorKind::InvalidUtf16 })
}

fn line_at(bytes: &[u8], offset: usize) -> usize {
    bytes[..offset].iter().filter(|byte| **byte == b'\n').count() + 1
}
