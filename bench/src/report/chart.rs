//! Draws the report's bar chart as SVG.
//!
//! A bar's length is the median of its runs, and its whisker reaches from the least run to the greatest.

use std::fmt::Write;

use super::{Samples, format_number};

// All lengths are in pixels.
const WIDTH: f64 = 860.0;
const MARGIN: f64 = 12.0;
/// The bars start this far from the left edge, to leave room for their names.
const BARS_START: f64 = 330.0;
const LONGEST_BAR: f64 = 440.0;
const LINE_HEIGHT: f64 = 22.0;
const WEIRGATE_COLOUR: &str = "#0b7285";
const PEER_COLOUR: &str = "#adb5bd";

/// A group of bars that share a scale.
pub struct Panel {
    pub title: String,
    /// Says what the bars measure, and whether more or less is better.
    pub scale: String,
    pub bars: Vec<Bar>,
}

pub struct Bar {
    pub name: String,
    pub samples: Samples,
}

/// Returns an SVG document with the panels one below the other.
pub fn draw(panels: &[Panel]) -> String {
    let mut svg = String::new();
    let mut y = LINE_HEIGHT;
    let legend = "A bar is the median of its runs. Its whisker runs from the least to the greatest.";
    draw_text(&mut svg, MARGIN, y, r##"fill="#666""##, legend);
    for Panel { title, scale, bars } in panels {
        y += 1.8 * LINE_HEIGHT;
        draw_text(&mut svg, MARGIN, y, r#"font-weight="bold""#, title);
        draw_text(&mut svg, WIDTH - MARGIN, y, r##"fill="#666" text-anchor="end""##, scale);
        let greatest = greatest_figure(bars);
        for bar in bars {
            y += LINE_HEIGHT;
            draw_bar(&mut svg, y, bar, greatest);
        }
    }
    let height = (y + LINE_HEIGHT).round();
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" font-family="sans-serif" font-size="13">
<rect width="{WIDTH}" height="{height}" fill="#fff"/>
{svg}</svg>
"##
    )
}

/// Returns the greatest figure of any run of these bars. It is always above zero, so it can be divided by.
fn greatest_figure(bars: &[Bar]) -> f64 {
    let mut greatest = f64::MIN_POSITIVE;
    for bar in bars {
        let [_, most] = bar.samples.range();
        greatest = greatest.max(most);
    }
    greatest
}

/// Draws a bar with its name, whisker and median on the line at `y`. The figure `greatest` gets the full length.
fn draw_bar(svg: &mut String, y: f64, bar: &Bar, greatest: f64) {
    let Bar { name, samples } = bar;
    let length_of = |figure: f64| LONGEST_BAR * figure / greatest;
    let [least, most] = samples.range().map(|figure| BARS_START + length_of(figure));
    let middle = y - 4.0;
    let length = length_of(samples.median());
    let colour = if name.starts_with("weirgate") { WEIRGATE_COLOUR } else { PEER_COLOUR };
    draw_text(svg, BARS_START - 8.0, y, r#"text-anchor="end""#, name);
    let _ = writeln!(
        svg,
        r##"<path d="M{BARS_START} {middle:.0}h{length:.1}" stroke="{colour}" stroke-width="15"/>
<path d="M{least:.1} {middle:.0}m0-4v8m0-4H{most:.1}m0-4v8" stroke="#000" fill="none"/>"##
    );
    draw_text(svg, most + 6.0, y, "", &format_number(samples.median()));
}

/// Draws text, without the backticks of its Markdown. `attributes` are added to the SVG element.
fn draw_text(svg: &mut String, x: f64, y: f64, attributes: &str, text: &str) {
    let text = text.replace('`', "").replace('&', "&amp;").replace('<', "&lt;");
    let _ = writeln!(svg, r#"<text x="{x:.0}" y="{y:.0}" {attributes}>{text}</text>"#);
}
