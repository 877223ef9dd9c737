//! Kubernetes quantities, such as `1.5Gi`.

#![no_main]

use mesolet_fuzz::with_heap_limit;
use mesolet_pod::Quantity;

fn check(text: &str) -> Option<Quantity> {
    let quantity = match with_heap_limit(1024 + 8 * text.len(), || text.parse::<Quantity>()) {
        Ok(quantity) => quantity,
        Err(error) => {
            let message = error.to_string();
            assert!(!message.contains(|c: char| c.is_ascii_control()), "{message:?}");
            let advice = message.rsplit_once(" is not a quantity; ").unwrap().1;
            for guess in advice.split('"').skip(1).step_by(2) {
                assert!(guess.parse::<Quantity>().is_ok(), "{message}");
            }
            return None;
        }
    };
    assert_eq!(quantity.to_string().parse(), Ok(quantity));
    if let Ok(float) = text.parse::<f64>() {
        let expected = float.clamp(0.0, i64::MAX as f64);
        assert!((quantity.whole() as f64 - expected).abs() <= 1.0 + expected * 1e-12, "{quantity} is not {float}");
    }
    if quantity >= Quantity::default() && quantity.milli() < u64::MAX {
        assert_eq!(quantity.milli().div_ceil(1000), quantity.whole());
        assert!(Quantity::from_milli(quantity.milli()) >= quantity);
        assert!(quantity.milli() == 0 || Quantity::from_milli(quantity.milli() - 1) < quantity);
        assert!(Quantity::from_bytes(quantity.whole()) >= quantity);
    }
    Some(quantity)
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (first, second) = text.split_once(',').unwrap_or((text, "1"));
    let (Some(first), Some(second)) = (check(first), check(second)) else { return };
    let sum = first + second;
    assert_eq!(sum, second + first);
    assert_eq!(sum.to_string().parse(), Ok(sum));
    assert!(second < Quantity::default() || sum >= first);
});
