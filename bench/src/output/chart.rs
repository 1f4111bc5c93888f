//! A line chart as SVG.

use super::axis::{Axis, Quantity};
use super::markup::escape;

const WIDTH: f64 = 900.0;
/// The edges of the area that is plotted in.
const LEFT: f64 = 96.0;
const RIGHT: f64 = WIDTH - 40.0;
const TOP: f64 = 48.0;
const BOTTOM: f64 = 368.0;
const LEGEND_TOP: f64 = BOTTOM + 72.0;
const LEGEND_ROW: f64 = 20.0;
/// A generous guess, since the viewer picks the font.
const CHARACTER_WIDTH: f64 = 7.4;
const MAX_LABEL: usize = 90;
/// These stay apart for most colour-blind readers.
const COLOURS: [&str; 8] =
    ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#555555"];
const DASHES: [&str; 3] = ["none", "7 5", "1 5"];
/// Each colour with each kind of dash.
pub(super) const MAX_SERIES: usize = COLOURS.len() * DASHES.len();

pub(super) type Point = (f64, f64);

#[derive(Default)]
pub(super) struct Series {
    pub(super) label: String,
    /// Beyond the last colour, they repeat with the next kind of dash.
    pub(super) colour: usize,
    pub(super) dash: usize,
    /// The line is broken between one of these and the next.
    pub(super) strokes: Vec<Vec<Point>>,
    /// Points to mark, and whether each mark is filled.
    pub(super) marks: Vec<(Point, bool)>,
}

pub(super) struct Chart {
    pub(super) title: String,
    pub(super) x: (Quantity, &'static str),
    pub(super) y: (Quantity, &'static str),
    pub(super) series: Vec<Series>,
    /// Stretches of the x axis to shade.
    pub(super) bands: Vec<(f64, f64)>,
    pub(super) notes: Vec<String>,
}

impl Chart {
    pub(super) fn to_svg(&self) -> String {
        let points = || self.series.iter().flat_map(|series| series.strokes.iter().flatten());
        let x = Axis::fit(self.x.0, points().map(|point| point.0));
        let y = Axis::fit(self.y.0, points().map(|point| point.1));
        let (legend, height) = self.legend();
        let title = escape(&self.title);
        let mut svg = format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {height}\" width=\"{WIDTH}\" \
             height=\"{height}\" role=\"img\" font-family=\"sans-serif\" font-size=\"12\" fill=\"#333\">\n\
             <title>{title}</title>\n<rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n\
             <text x=\"{LEFT}\" y=\"28\" font-size=\"16\" font-weight=\"bold\">{title}</text>\n"
        );
        for (from, until) in &self.bands {
            let [from, until] = [from, until].map(|edge| across(x.fraction(*edge).max(0.0)));
            svg += &format!(
                "<rect x=\"{from:.1}\" y=\"{TOP}\" width=\"{:.1}\" height=\"{}\" fill=\"#fbe3d6\"/>\n",
                until - from,
                BOTTOM - TOP
            );
        }
        svg += &self.frame(&x, &y);
        // The first is drawn last, and so lies on top.
        svg.extend(self.series.iter().rev().map(|series| series.draw(&x, &y)));
        svg + &legend + "</svg>\n"
    }

    fn frame(&self, x: &Axis, y: &Axis) -> String {
        let (mut grid, mut labels) = (String::new(), String::new());
        for (fraction, label) in x.ticks() {
            grid += &format!("M{:.1} {TOP}V{BOTTOM}", across(fraction));
            labels += &text((across(fraction), BOTTOM + 19.0), "middle", &label);
        }
        for (fraction, label) in y.ticks() {
            grid += &format!("M{LEFT} {:.1}H{RIGHT}", up(fraction));
            labels += &text((LEFT - 8.0, up(fraction) + 4.0), "end", &label);
        }
        labels += &text((across(0.5), BOTTOM + 42.0), "middle", self.x.1);
        let upright = text((-up(0.5), 18.0), "middle", self.y.1);
        format!(
            "<path d=\"{grid}\" stroke=\"#e3e3e3\" fill=\"none\"/>\n\
             <path d=\"M{LEFT} {TOP}V{BOTTOM}H{RIGHT}\" stroke=\"#888\" fill=\"none\"/>\n\
             {labels}<g transform=\"rotate(-90)\">{upright}</g>\n"
        )
    }

    /// The legend and the notes, and the height that the chart has with them.
    fn legend(&self) -> (String, f64) {
        let labels: Vec<String> = self.series.iter().map(|series| shorten(&series.label)).collect();
        let longest = labels.iter().map(|label| label.chars().count()).max().unwrap_or(0);
        let column_width = 56.0 + longest as f64 * CHARACTER_WIDTH;
        let columns = (((WIDTH - LEFT) / column_width) as usize).max(1);
        let (mut svg, mut y) = (String::new(), LEGEND_TOP - LEGEND_ROW);
        for (at, (series, label)) in
            self.series.iter().zip(&labels).enumerate().filter(|_| longest > 0)
        {
            let x = LEFT + (at % columns) as f64 * column_width;
            y = LEGEND_TOP + (at / columns) as f64 * LEGEND_ROW;
            svg += &format!("<path d=\"M{x:.1} {}h28\" {}/>", y - 4.0, series.style());
            svg += &text((x + 35.0, y), "start", label);
        }
        for note in &self.notes {
            y += LEGEND_ROW;
            svg += &format!("<g fill=\"#666\">{}</g>", text((LEFT, y), "start", note));
        }
        (svg, y + 16.0)
    }
}

impl Series {
    fn colour(&self) -> &'static str {
        COLOURS[self.colour % COLOURS.len()]
    }

    fn style(&self) -> String {
        let dash = DASHES[(self.dash + self.colour / COLOURS.len()) % DASHES.len()];
        format!(
            "fill=\"none\" stroke=\"{}\" stroke-width=\"2\" stroke-dasharray=\"{dash}\" \
             stroke-linejoin=\"round\" stroke-linecap=\"round\"",
            self.colour()
        )
    }

    fn draw(&self, x: &Axis, y: &Axis) -> String {
        let place = |point: &Point| (across(x.fraction(point.0)), up(y.fraction(point.1)));
        let steps = self.strokes.iter().flat_map(|stroke| {
            let step = |(at, (x, y))| format!("{}{x:.1} {y:.1}", if at == 0 { 'M' } else { 'L' });
            stroke.iter().map(place).enumerate().map(step)
        });
        let mut svg = format!("<path d=\"{}\" {}/>\n", steps.collect::<String>(), self.style());
        for (point, is_filled) in &self.marks {
            let ((x, y), colour) = (place(point), self.colour());
            let (radius, fill) = if *is_filled { (2.5, colour) } else { (4.5, "#fff") };
            svg += &format!(
                "<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"{radius}\" fill=\"{fill}\" stroke=\"{colour}\" stroke-width=\"1.5\"/>\n"
            );
        }
        svg
    }
}

fn across(fraction: f64) -> f64 {
    LEFT + fraction * (RIGHT - LEFT)
}

fn up(fraction: f64) -> f64 {
    BOTTOM - fraction * (BOTTOM - TOP)
}

fn text((x, y): Point, anchor: &str, content: &str) -> String {
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{}</text>\n", escape(content))
}

/// Keeps the end, where paths differ.
fn shorten(label: &str) -> String {
    match label.chars().count().saturating_sub(MAX_LABEL) {
        0 => label.to_owned(),
        excess => std::iter::once('…').chain(label.chars().skip(excess + 1)).collect(),
    }
}
