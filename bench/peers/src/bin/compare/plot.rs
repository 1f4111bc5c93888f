//! One picture of one placement: round trip against size, beside bars for the 32 B figures.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::contestant::Contestant;
use crate::placement::nearest;
use crate::summary::{Scope, Summary};
use crate::table;
use crate::work::{Metric, Work, size_name};

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const FONT: &str = "sans-serif";
const GRID: RGBColor = RGBColor(228, 228, 228);

/// Okabe and Ito's colours, which readers with colour blindness can tell apart.
fn colour(contestant: Contestant) -> RGBColor {
    match contestant {
        Contestant::Floor => RGBColor(110, 110, 110),
        Contestant::Sidelane => RGBColor(213, 94, 0),
        Contestant::Aeron => RGBColor(0, 114, 178),
        Contestant::Ucp => RGBColor(0, 158, 115),
        Contestant::Uct => RGBColor(86, 180, 233),
        Contestant::Iceoryx2 => RGBColor(204, 121, 167),
        _ => RGBColor(230, 159, 0),
    }
}

fn label(contestant: Contestant) -> String {
    format!("{}{}", contestant.name(), if contestant.touches_payload() { "" } else { " *" })
}

pub fn draw(summary: &Summary<'_>, floor_ns: Option<f64>) -> Result<String> {
    let asked = floor_ns.and_then(|floor| nearest(&summary.floors, floor));
    let placement = asked.or(summary.usual_placement());
    let scope = |work, metric| Scope { work, metric, placement };
    let mut svg = String::new();
    {
        let whole = SVGBackend::with_string(&mut svg, (1000, 520)).into_drawing_area();
        whole.fill(&WHITE)?;
        let (charts, footer) = whole.split_vertically(490);
        let (left, right) = charts.split_horizontally(610);
        let (upper, lower) = right.split_vertically(245);
        let small = scope(Work::SMALL_ROUND_TRIP, Metric::Mean);
        sweep(&left, summary, small)?;
        bars(&upper, summary, small, "32 B round trip (less is better)", table::time)?;
        let stream = scope(Work::Stream, Metric::Rate);
        bars(&lower, summary, stream, "32 B one way (more is better)", table::rate)?;
        let floor = placement.map_or("unknown".to_owned(), |at| table::time(summary.floors[at]));
        let machine = &summary.results.machine;
        let note = format!("* Neither writes nor reads the payload. {machine}, floor {floor}.");
        footer.draw_text(&note, &(FONT, 15).into_font().color(&BLACK.mix(0.7)), (16, 6))?;
        whole.present()?;
    }
    Ok(svg)
}

/// Both axes hold logarithms, which puts their marks at round sizes and times.
fn sweep(area: &Area<'_>, summary: &Summary<'_>, scope: Scope) -> Result<()> {
    let mut works = summary.results.works.clone();
    works.retain(|work| matches!(work, Work::RoundTrip { .. }));
    works.sort();
    let line = |&contestant: &Contestant| {
        let point = |&work: &Work| {
            let time = summary.best(contestant, Scope { work, ..scope })?;
            Some(((work.size() as f64).log2(), time.log10()))
        };
        (contestant, works.iter().filter_map(point).collect::<Vec<_>>())
    };
    let mut lines: Vec<_> = summary.results.contestants.keys().map(line).collect();
    lines.retain(|(_, points)| !points.is_empty());
    let times = lines.iter().flat_map(|(_, points)| points).map(|&(_, time)| time);
    let (least, most) = (times.clone().fold(2.0, f64::min), times.fold(3.0, f64::max));

    let mut chart = ChartBuilder::on(area)
        .caption("Round trip by size (less is better)", (FONT, 20))
        .margin(14)
        .x_label_area_size(26)
        .y_label_area_size(58)
        .build_cartesian_2d(2.5..24.5, least - 0.2..most + 0.2)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(GRID)
        .label_style((FONT, 15))
        .x_labels(12)
        .x_label_formatter(&|power: &f64| match power.round() as u32 {
            power if power % 4 == 0 => size_name(1 << power),
            _ => String::new(),
        })
        .y_labels((most - least + 2.4) as usize)
        .y_label_formatter(&|&power| power_of_ten(power))
        .draw()?;
    for (contestant, points) in lines {
        let colour = colour(contestant);
        let style = colour.stroke_width(if contestant == Contestant::Sidelane { 4 } else { 2 });
        chart.draw_series(points.iter().map(|&point| Circle::new(point, 3, colour.filled())))?;
        chart
            .draw_series(LineSeries::new(points, style))?
            .label(label(contestant))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).label_font((FONT, 16));
    Ok(legend.background_style(WHITE).border_style(GRID).draw()?)
}

fn power_of_ten(power: f64) -> String {
    let whole = power.round() as usize;
    match ["ns", "µs", "ms", "s"].get(whole / 3) {
        Some(unit) if (power - whole as f64).abs() < 0.01 => {
            format!("{} {unit}", [1, 10, 100][whole % 3])
        }
        _ => String::new(),
    }
}

/// On a linear scale. A bar that would dwarf the rest is broken off.
fn bars(
    area: &Area<'_>,
    summary: &Summary<'_>,
    scope: Scope,
    title: &str,
    show: fn(f64) -> String,
) -> Result<()> {
    const LEFT: i32 = 100;
    const LONGEST: f64 = 200.0;
    let figure = |&one: &Contestant| Some((one, summary.best(one, scope)?));
    let mut figures: Vec<_> = summary.results.contestants.keys().filter_map(figure).collect();
    figures.sort_by(|one, other| one.1.total_cmp(&other.1));
    let full = match figures[..] {
        [.., (_, second), (_, most)] if most > 5.0 * second => 1.2 * second,
        [.., (_, most)] => most,
        [] => return Ok(()),
    };
    if scope.metric == Metric::Rate {
        figures.reverse();
    }
    let area = area.margin(14, 0, 0, 0).titled(title, (FONT, 20))?;
    let text = |side| TextStyle::from((FONT, 16)).pos(Pos::new(side, VPos::Center));
    for ((contestant, value), y) in figures.into_iter().zip((22..).step_by(27)) {
        let end = LEFT + (LONGEST * (value / full).min(1.0)).ceil() as i32;
        area.draw(&Rectangle::new([(LEFT, y - 9), (end, y + 9)], colour(contestant).filled()))?;
        if value > full {
            let gap = [(end - 20, y + 11), (end - 12, y - 11)];
            area.draw(&PathElement::new(gap, WHITE.stroke_width(5)))?;
        }
        area.draw_text(&label(contestant), &text(HPos::Right), (LEFT - 8, y))?;
        area.draw_text(&show(value), &text(HPos::Left), (end + 6, y))?;
    }
    Ok(())
}
