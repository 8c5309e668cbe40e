//! Suggestions for a misspelt name.

/// "; did you mean a, b?" with the names nearest to `wrong`, or nothing if none is near.
pub(super) fn suggest<'a>(wrong: &str, known: impl Iterator<Item = &'a str>) -> String {
    let wrong = wrong.to_ascii_lowercase();
    let limit = wrong.len().div_ceil(4).clamp(1, 3);
    let head = wrong.get(..3).unwrap_or_default();
    let tail = wrong
        .get(wrong.len().saturating_sub(3)..)
        .unwrap_or_default();
    let mut near: Vec<_> = known
        .filter_map(|name| {
            // A kernel has 100,000 names, so most are ruled out by a glance at their ends.
            let plausible = name.len().abs_diff(wrong.len()) <= limit
                && (wrong.len() < 8 || name.starts_with(head) || name.ends_with(tail));
            let distance = plausible
                .then(|| strsim::osa_distance(&wrong, name))
                .filter(|distance| *distance <= limit);
            let extends = || wrong.len() > 3 && name.contains(&wrong);
            distance
                .or_else(|| extends().then_some(limit + name.len()))
                .map(|distance| (distance, name))
        })
        .collect();
    near.sort_unstable();
    near.dedup();
    let names: Vec<_> = near.iter().take(4).map(|(_, name)| *name).collect();
    if names.is_empty() {
        return String::new();
    }
    format!("; did you mean {}?", names.join(", "))
}
