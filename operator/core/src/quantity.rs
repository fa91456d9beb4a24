//! Kubernetes quantities, such as `500m` and `2Gi`.

use serde_json::Value;

const DECIMAL: [&str; 8] = ["m", "", "k", "M", "G", "T", "P", "E"];
const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// A quantity as an API server writes one: always a string.
pub fn text(amount: &Value) -> String {
    amount.as_str().map_or_else(|| amount.to_string(), str::to_owned)
}

/// A quantity in thousandths, rounded up. `None` if it is malformed, negative or absurdly large.
pub fn thousandths(amount: &Value) -> Option<u128> {
    let text = text(amount);
    let (number, suffix) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let power = |suffixes: &[&str]| (0_u32..).zip(suffixes).find(|(_, known)| **known == suffix).map(|found| found.0);
    let scale = match (power(&DECIMAL), power(&BINARY)) {
        (Some(power), _) => 1000_u128.pow(power),
        (_, Some(power)) => 1024_u128.pow(power + 1) * 1000,
        _ => 10_u128.checked_pow(suffix.strip_prefix(['e', 'E'])?.parse().ok()?)?.checked_mul(1000)?,
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    Some(digits.checked_mul(scale)?.div_ceil(10_u128.checked_pow(u32::try_from(fraction.len()).ok()?)?))
}

/// A quantity in whole units, for a metric or a percentage.
#[expect(clippy::cast_precision_loss, reason = "neither needs more than fifteen digits")]
pub fn units(amount: &Value) -> Option<f64> {
    thousandths(amount).map(|thousandths| thousandths as f64 / 1000.0)
}

/// An amount in thousandths as an API server writes it, with the largest suffix that loses nothing.
pub fn canonical(thousandths: u128) -> String {
    let binary = (1_u32..).zip(BINARY).map(|(power, suffix)| (1024_u128.pow(power) * 1000, suffix));
    let decimal = (0_u32..).zip(DECIMAL).map(|(power, suffix)| (1000_u128.pow(power), suffix));
    let exact = decimal.chain(binary).filter(|(scale, _)| thousandths > 0 && thousandths.is_multiple_of(*scale));
    exact
        .max_by_key(|(scale, _)| *scale)
        .map_or("0".into(), |(scale, suffix)| format!("{}{suffix}", thousandths / scale))
}

/// A quantity that cannot be parsed exceeds every bound.
pub fn exceeds(amount: &Value, bound: &Value) -> bool {
    thousandths(amount).is_none_or(|amount| thousandths(bound).is_some_and(|bound| amount > bound))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_canonical_quantity_reads_back_as_it_was() {
        for text in ["0", "250m", "1500m", "3", "2k", "1536Mi", "2Gi", "5G"] {
            assert_eq!(canonical(thousandths(&json!(text)).unwrap()), text);
        }
    }

    #[test]
    fn amounts_compare_across_units() {
        let read = |text: &str| thousandths(&json!(text));
        assert_eq!([read("500m"), read(".5"), read("0.5")], [Some(500); 3]);
        assert_eq!([read("2k"), read("2e3"), thousandths(&json!(2000))], [Some(2_000_000); 3]);
        assert_eq!(read("1.5Gi"), read("1536Mi"));
        assert_eq!([read(""), read("-1"), read("1x"), read("1.2.3"), read("9e99")], [None; 5]);
        assert!(exceeds(&json!("1Gi"), &json!("1G")) && !exceeds(&json!("1000m"), &json!(1)));
        assert!(exceeds(&json!("9e99"), &json!("1Ei")));
    }
}
