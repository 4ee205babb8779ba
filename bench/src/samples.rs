//! One figure, as each run measured it.

/// Never empty.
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
    /// The samples of each figure, given the figures of each run.
    pub fn of_each<const N: usize>(runs: &[[f64; N]]) -> [Self; N] {
        std::array::from_fn(|figure| runs.iter().map(|run| run[figure]).collect())
    }

    pub fn median(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
    }

    /// The least and the greatest.
    pub fn range(&self) -> [f64; 2] {
        percentiles(self.0.clone(), [0.0, 100.0])
    }

    pub fn times(&self, factor: f64) -> Self {
        self.0.iter().map(|figure| figure * factor).collect()
    }

    /// Run by run, so that a slow spell of the machine falls on both sides.
    pub fn over(&self, other: &Self) -> Self {
        self.0.iter().zip(&other.0).map(|(one, other)| one / other).collect()
    }

    pub fn less(&self, other: &Self) -> Self {
        self.0.iter().zip(&other.0).map(|(one, other)| one - other).collect()
    }

    pub fn show(&self, unit: &str) -> String {
        let (median, [least, most]) = (self.median(), self.range());
        match 100.0 * (most - median).max(median - least) / median.abs() {
            spread if self.0.len() > 1 && spread.is_finite() => format!("{}{unit} ±{spread:.0}%", number(median)),
            _ => number(median) + unit,
        }
    }
}

pub fn percentiles<const N: usize>(mut figures: Vec<f64>, wanted: [f64; N]) -> [f64; N] {
    figures.sort_by(f64::total_cmp);
    wanted.map(|percent| figures[((figures.len() as f64 * percent / 100.0) as usize).min(figures.len() - 1)])
}

/// To three digits that matter, with commas between thousands.
pub fn number(value: f64) -> String {
    if !value.is_normal() {
        return value.to_string();
    }
    let places = 2 - value.abs().log10().floor() as i32;
    if places > 0 {
        return format!("{value:.0$}", places.min(4) as usize);
    }
    let mut digits = format!("{:.0}", (value.abs() / 10f64.powi(-places)).round() * 10f64.powi(-places));
    (1..digits.len()).rev().skip(2).step_by(3).for_each(|at| digits.insert(at, ','));
    if value < 0.0 { format!("-{digits}") } else { digits }
}

#[test]
fn figures_are_rounded_and_show_their_spread() {
    assert_eq!(
        [1_234_567.0, 99_960.0, 123.4, 12.34, -0.456_7, 0.0].map(number),
        ["1,230,000", "100,000", "123", "12.3", "-0.457", "0"]
    );
    assert_eq!(Samples::from_iter([4.0, 1.0, 9.0, 2.0]).median(), 3.0);
    let runs = Samples::from_iter([110.0, 80.0, 100.0]);
    assert_eq!(
        [runs.show(" ms"), runs.over(&Samples::from_iter([11.0, 40.0, 20.0])).show("")],
        ["100 ms ±20%", "5.00 ±100%"]
    );
}
