//! The text of `mesolet why --to`.

use mesolet_console::connection::{ConnectionReport, EndReport, PathReport, PolicyReport, Verdict};

use crate::output::{Row, Style, columns, field, plain, table};

const MAX_PATHS: usize = 10;

pub(super) fn render(ConnectionReport { client, paths, notes, verdict, .. }: &ConnectionReport) -> String {
    let mut fields = vec![field("From", plain(describe(client, None))), field("Verdict", verdict_cell(*verdict))];
    fields.extend(notes.iter().map(|note| field("Note", (Style::Warning, note.clone()))));
    let mut parts = vec![columns(&fields)];
    parts.extend(paths.iter().take(MAX_PATHS).map(render_path));
    if paths.len() > MAX_PATHS {
        parts.push(format!("-o json has {} more endpoints and ports.\n", paths.len() - MAX_PATHS));
    }
    parts.join("\n")
}

fn render_path(PathReport { server, port, verdict, cause, message, fixes, policies }: &PathReport) -> String {
    let mut fields = vec![
        field("To", plain(describe(server, port.as_deref()))),
        field("Why", (verdict_cell(*verdict).0, format!("{message} [{cause}]"))),
    ];
    fields.extend(fixes.iter().enumerate().map(|(index, fix)| field(if index == 0 { "Fix" } else { "" }, plain(fix))));
    if policies.is_empty() {
        return columns(&fields);
    }
    columns(&fields) + "\n" + &table(&["DIRECTION", "POLICY", "RULE", ""], policies.iter().flat_map(policy_rows))
}

fn policy_rows(PolicyReport { name, direction, error, rules }: &PolicyReport) -> Vec<Row> {
    let row = |rule: String, result| vec![plain(direction), plain(name), plain(rule), result];
    match error {
        Some(error) => {
            vec![row("-".to_owned(), (Style::Bad, format!("cannot be applied, so it allows nothing: {error}")))]
        }
        None if rules.is_empty() => vec![row("-".to_owned(), plain("has no rules, so it allows nothing"))],
        None => Vec::from_iter(rules.iter().zip(1..).map(|(rule, number)| {
            row(format!("{number}"), (if rule.allows() { Style::Good } else { Style::Plain }, rule.message.clone()))
        })),
    }
}

fn verdict_cell(verdict: Verdict) -> (Style, String) {
    let (style, text) = match verdict {
        Verdict::Denied => (Style::Bad, "denied"),
        Verdict::Partly => (Style::Warning, "partly allowed"),
        Verdict::Unknown => (Style::Warning, "unknown"),
        Verdict::Allowed => (Style::Good, "allowed"),
    };
    (style, text.to_owned())
}

fn describe(EndReport { name, address, node, labels }: &EndReport, port: Option<&str>) -> String {
    let labels = Vec::from_iter(labels.iter().map(|(key, value)| format!("{key}={value}"))).join(",");
    let details = [
        port.map(|port| format!(", port {port}")),
        address.zip(node.as_ref()).map(|(address, node)| format!(", at {address} on {node}")),
        (!labels.is_empty()).then(|| format!(", with {labels}")),
    ];
    name.clone() + &String::from_iter(details.into_iter().flatten())
}
