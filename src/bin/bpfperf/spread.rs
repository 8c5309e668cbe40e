//! The mean and the spread of a series, as perf's summaries give them.

use crate::recording::output::float;

#[derive(Clone, Copy, Default)]
pub struct Spread {
    pub count: u64,
    pub total: u64,
    pub min: u64,
    pub max: u64,
    /// The sum of the squared distances from the mean, kept by Welford's method.
    squares: f64,
}

impl Spread {
    pub fn add(&mut self, value: u64) {
        let before = self.mean();
        self.min = if self.count == 0 {
            value
        } else {
            self.min.min(value)
        };
        (self.count, self.total) = (self.count + 1, self.total.saturating_add(value));
        self.max = self.max.max(value);
        self.squares += (float(value) - before) * (float(value) - self.mean());
    }

    pub fn mean(&self) -> f64 {
        float(self.total) / float(self.count.max(1))
    }

    /// The standard deviation of the mean, which perf calls stddev.
    pub fn error(&self) -> f64 {
        (self.squares / float(self.count.max(2) - 1) / float(self.count.max(1))).sqrt()
    }

    pub fn error_percent(&self) -> f64 {
        if self.total == 0 {
            0.0
        } else {
            100.0 * self.error() / self.mean()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Python's `statistics.stdev` gives 2.13809 for these, and √8 is 2.82843.
    #[test]
    fn the_error_is_that_of_the_mean() {
        let mut spread = Spread::default();
        for value in [4, 2, 4, 4, 5, 9, 5, 7] {
            spread.add(value);
        }
        assert_eq!((spread.min, spread.max), (2, 9));
        assert_eq!(
            format!(
                "{} {:.4} {:.2}",
                spread.mean(),
                spread.error(),
                spread.error_percent()
            ),
            "5 0.7559 15.12"
        );
    }
}
