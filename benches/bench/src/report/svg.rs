//! The little of SVG that the plots need.

/// Okabe and Ito's colours, which stay apart for colour-blind readers.
pub(super) const COLOURS: [&str; 7] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"];
pub(super) const GRID: &str = "#e2e2e2";

pub(super) type Point = (f64, f64);

pub(super) struct Svg(String);

impl Svg {
    pub fn new(width: f64, height: f64, title: &str, subtitle: &str) -> Self {
        let (title, subtitle) = (escape(title), escape(subtitle));
        Self(format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" height="{height}" font-family="sans-serif" font-size="12">
<title>{title}</title>
<rect width="100%" height="100%" fill="#fff"/>
<text x="16" y="26" font-size="16" font-weight="bold">{title}</text>
<text x="16" y="45" fill="#555">{subtitle}</text>
"##
        ))
    }

    /// `anchor` is start, middle or end.
    pub fn text(&mut self, (x, y): Point, anchor: &str, text: &str) {
        self.0 += &format!("<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{}</text>\n", escape(text));
    }

    pub fn line(&mut self, points: &[Point], colour: &str, width: f64, dashed: bool) {
        let points: Vec<_> = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        let (points, dashes) = (points.join(" "), if dashed { " stroke-dasharray=\"6 4\"" } else { "" });
        self.0 += &format!(
            "<polyline points=\"{points}\" fill=\"none\" stroke=\"{colour}\" stroke-width=\"{width}\"{dashes}/>\n"
        );
    }

    pub fn dot(&mut self, (x, y): Point, colour: &str) {
        self.0 += &format!("<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"3.5\" fill=\"{colour}\"/>\n");
    }

    pub fn square(&mut self, (x, y): Point, colour: &str) {
        self.rect((x - 4.5, y - 4.5), (9.0, 9.0), colour);
    }

    pub fn rect(&mut self, (x, y): Point, (width, height): Point, colour: &str) {
        self.0 += &format!(
            "<rect x=\"{x:.1}\" y=\"{y:.1}\" width=\"{width:.1}\" height=\"{height:.1}\" fill=\"{colour}\"/>\n"
        );
    }

    pub fn finish(self) -> String {
        self.0 + "</svg>\n"
    }
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// Round times from zero to the first at or past `seconds`, with their labels.
pub(super) fn time_ticks(seconds: f64) -> Vec<(f64, String)> {
    let seconds = seconds.max(1e-3);
    let power = 10f64.powf((seconds / 8.0).log10().floor());
    let step = [1.0, 2.0, 5.0].into_iter().find(|step| step * power * 8.0 >= seconds).unwrap_or(10.0) * power;
    let label = |tick: f64| {
        let micros = (tick * 1e6).round();
        if step >= 0.1 { format!("{} s", micros / 1e6) } else { format!("{} ms", micros / 1e3) }
    };
    (0..=(seconds / step).ceil() as u32).map(|n| f64::from(n) * step).map(|tick| (tick, label(tick))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_and_cover_the_range() {
        let labels = |seconds| time_ticks(seconds).into_iter().map(|(_, label)| label).collect::<Vec<_>>().join(", ");
        assert_eq!(labels(2.2), "0 s, 0.5 s, 1 s, 1.5 s, 2 s, 2.5 s");
        assert_eq!(labels(0.021), "0 ms, 5 ms, 10 ms, 15 ms, 20 ms, 25 ms");
    }

    #[test]
    fn a_file_name_cannot_break_the_markup() {
        assert!(Svg::new(1.0, 1.0, "a<b&c", "").finish().contains("<title>a&lt;b&amp;c</title>"));
    }
}
