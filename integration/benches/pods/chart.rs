//! Each measure as a bar: mesolet's share of what upstream takes.

use crate::report::{Row, format_number};

const LEFT: f64 = 215.0;
/// The length of upstream's bar.
const WHOLE: f64 = 300.0;
const LINE: usize = 26;

pub(crate) fn svg(rows: &[Row]) -> String {
    let compared = Vec::from_iter(rows.iter().filter_map(|row| Some((row, row.upstream?))));
    let bar = |(place, (row, upstream)): (usize, &(&Row, f64))| {
        let (top, share) = (40 + place * LINE, row.mesolet / upstream);
        let (baseline, length) = (top + 13, WHOLE * share.min(1.0));
        format!(
            r##"<text x="{}" y="{baseline}" text-anchor="end">{}</text>
<rect x="{LEFT}" y="{top}" width="{WHOLE}" height="17" fill="#d0d7de"/>
<rect x="{LEFT}" y="{top}" width="{length:.1}" height="17" fill="#0969da"/>
<text x="{}" y="{baseline}"><tspan font-weight="bold">{share:.2}×</tspan> {} of {} {}</text>
"##,
            LEFT - 10.0,
            row.name,
            LEFT + WHOLE + 10.0,
            format_number(row.mesolet),
            format_number(*upstream),
            row.unit,
        )
    };
    let (bars, height) = (String::from_iter(compared.iter().enumerate().map(bar)), 46 + compared.len() * LINE);
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="740" height="{height}" font-family="sans-serif" font-size="13" fill="#1f2328">
<rect width="740" height="{height}" fill="#fff"/>
<text x="{LEFT}" y="24"><tspan fill="#0969da" font-weight="bold">mesolet</tspan> as a share of the upstream scheduler and kubelet; less is better</text>
{bars}</svg>
"##
    )
}
