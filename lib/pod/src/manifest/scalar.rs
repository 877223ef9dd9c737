//! What an unquoted YAML scalar means to kubectl, which reads YAML 1.1.

use super::tree::Value;

pub(super) fn resolve(text: &str) -> Value {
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
