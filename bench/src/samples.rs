//! Summarises the measurements of a figure, and formats numbers for the report.

/// The values that the runs of a benchmark measured for one figure, in the order of the runs. There is at least one.
#[derive(Clone)]
pub struct Samples(Vec<f64>);

impl FromIterator<f64> for Samples {
    fn from_iter<T: IntoIterator<Item = f64>>(figures: T) -> Self {
        Self(figures.into_iter().collect())
    }
}

impl From<f64> for Samples {
    fn from(only: f64) -> Self {
        Self(vec![only])
    }
}

impl Samples {
    /// Collects one figure from the results of each run.
    pub fn of<R>(runs: &[R], figure: impl Fn(&R) -> f64) -> Self {
        runs.iter().map(figure).collect()
    }

    pub fn median(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
    }

    /// Returns the least value and the greatest.
    pub fn range(&self) -> [f64; 2] {
        percentiles(self.0.clone(), [0.0, 100.0])
    }

    /// Multiplies each value by `factor`.
    pub fn times(&self, factor: f64) -> Self {
        self.0.iter().map(|figure| figure * factor).collect()
    }

    /// Divides each value by `other`'s value from the same run, so that a slow spell of the machine affects both.
    pub fn divided_by(&self, other: &Self) -> Self {
        self.0.iter().zip(&other.0).map(|(one, other)| one / other).collect()
    }

    /// Subtracts from each value `other`'s value from the same run.
    pub fn minus(&self, other: &Self) -> Self {
        self.0.iter().zip(&other.0).map(|(one, other)| one - other).collect()
    }

    /// Formats the median with its unit. If there are several values, adds how far the furthest is from the median.
    pub fn show(&self, unit: &str) -> String {
        let median = self.median();
        let [least, most] = self.range();
        let spread_percent = 100.0 * (most - median).max(median - least) / median.abs();
        if self.0.len() > 1 && spread_percent.is_finite() {
            format!("{}{unit} ±{spread_percent:.0}%", format_number(median))
        } else {
            format_number(median) + unit
        }
    }
}

/// Returns the value at each of the `wanted` percentiles, without interpolating. `figures` must not be empty.
pub fn percentiles<const N: usize>(mut figures: Vec<f64>, wanted: [f64; N]) -> [f64; N] {
    figures.sort_by(f64::total_cmp);
    wanted.map(|percent| {
        let index = (figures.len() as f64 * percent / 100.0) as usize;
        figures[index.min(figures.len() - 1)]
    })
}

/// Formats a number to three significant digits, but at most four decimals, with commas between thousands.
pub fn format_number(value: f64) -> String {
    if !value.is_normal() {
        return value.to_string();
    }
    let decimals = 2 - value.abs().log10().floor() as i32;
    if decimals > 0 {
        return format!("{value:.0$}", decimals.min(4) as usize);
    }
    let step = 10f64.powi(-decimals);
    let rounded = (value.abs() / step).round() * step;
    let mut digits = format!("{rounded:.0}");
    // The commas are inserted from the right, so that none moves the place of the next.
    let mut ungrouped_digits = digits.len();
    while ungrouped_digits > 3 {
        ungrouped_digits -= 3;
        digits.insert(ungrouped_digits, ',');
    }
    if value < 0.0 { format!("-{digits}") } else { digits }
}

#[test]
fn figures_are_rounded_and_show_their_spread() {
    assert_eq!(
        [1_234_567.0, 99_960.0, 123.4, 12.34, -0.456_7, 0.0].map(format_number),
        ["1,230,000", "100,000", "123", "12.3", "-0.457", "0"]
    );
    assert_eq!(Samples::from_iter([4.0, 1.0, 9.0, 2.0]).median(), 3.0);
    let runs = Samples::from_iter([110.0, 80.0, 100.0]);
    assert_eq!(
        [runs.show(" ms"), runs.divided_by(&Samples::from_iter([11.0, 40.0, 20.0])).show("")],
        ["100 ms ±20%", "5.00 ±100%"]
    );
}
