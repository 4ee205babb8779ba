//! Panels of bars, as SVG. A bar is a median, and its whisker runs from the least run to the greatest.

use std::fmt::Write;

use super::{Samples, number};

const WIDTH: f64 = 860.0;
const BARS_START: f64 = 330.0;
const LONGEST_BAR: f64 = 440.0;
const LINE: f64 = 22.0;
const OURS: &str = "#0b7285";
const THEIRS: &str = "#adb5bd";

pub struct Panel {
    pub title: String,
    pub scale: String,
    pub bars: Vec<(String, Samples)>,
}

fn text(svg: &mut String, [x, y]: [f64; 2], style: &str, words: &str) {
    let words = words.replace('`', "").replace('&', "&amp;").replace('<', "&lt;");
    let _ = writeln!(svg, r#"<text x="{x:.0}" y="{y:.0}" {style}>{words}</text>"#);
}

pub fn draw(panels: &[Panel]) -> String {
    let (mut svg, mut y) = (String::new(), LINE);
    let key = "A bar is the median of its runs. Its whisker runs from the least to the greatest.";
    text(&mut svg, [12.0, y], r##"fill="#666""##, key);
    for Panel { title, scale, bars } in panels {
        y += 1.8 * LINE;
        text(&mut svg, [12.0, y], r#"font-weight="bold""#, title);
        text(&mut svg, [WIDTH - 12.0, y], r##"fill="#666" text-anchor="end""##, scale);
        let greatest = bars.iter().map(|(_, samples)| samples.range()[1]).fold(f64::MIN_POSITIVE, f64::max);
        for (name, samples) in bars {
            y += LINE;
            let length = |figure: f64| LONGEST_BAR * figure / greatest;
            let ([least, most], middle) = (samples.range().map(|figure| BARS_START + length(figure)), y - 4.0);
            let (bar, colour) = (length(samples.median()), if name.starts_with("weirgate") { OURS } else { THEIRS });
            text(&mut svg, [BARS_START - 8.0, y], r#"text-anchor="end""#, name);
            let _ = writeln!(
                svg,
                r##"<path d="M{BARS_START} {middle:.0}h{bar:.1}" stroke="{colour}" stroke-width="15"/>
<path d="M{least:.1} {middle:.0}m0-4v8m0-4H{most:.1}m0-4v8" stroke="#000" fill="none"/>"##
            );
            text(&mut svg, [most + 6.0, y], "", &number(samples.median()));
        }
    }
    let height = (y + LINE).round();
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" font-family="sans-serif" font-size="13">
<rect width="{WIDTH}" height="{height}" fill="#fff"/>
{svg}</svg>
"##
    )
}
