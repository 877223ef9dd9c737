//! Removes images that this node pulled and no longer uses.

use mesolet_config::GcConfig;
use mesolet_runtime::Runtime;

use super::Trigger;
use crate::images::{Images, UnusedImage};
use crate::stats::{self, Availability};

pub(super) async fn collect(
    runtime: &dyn Runtime,
    images: &Images,
    trigger: Trigger,
    config: &GcConfig,
) -> mesolet_runtime::Result<()> {
    let disk = runtime.info().image_dir.as_deref().and_then(stats::file_system);
    let mut to_free = match trigger {
        Trigger::DiskPressure => u64::MAX,
        Trigger::Periodic => disk.map_or(0, |(bytes, _)| bytes_to_free(bytes, config)),
    };
    for unused in images.unused().await? {
        if !should_remove(&unused, to_free, config) {
            continue;
        }
        let name = unused.image.tags.first().unwrap_or(&unused.image.id);
        match images.remove(&unused).await {
            Ok(()) => {
                tracing::info!("removed the unused image {name}");
                to_free = to_free.saturating_sub(unused.image.size.0);
            }
            Err(mesolet_runtime::Error::Failed(cause)) => tracing::debug!("keeping the image {name}: {cause}"),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Zero below the high threshold. From there on, enough to get down to the low threshold.
fn bytes_to_free(disk: Availability, config: &GcConfig) -> u64 {
    let share = |percent: u8| (u128::from(disk.capacity) * u128::from(percent) / 100) as u64;
    let (used, high) = (disk.capacity.saturating_sub(disk.available), config.image_gc_high_threshold);
    if high < 100 && used >= share(high) { used - share(config.image_gc_low_threshold.min(high)) } else { 0 }
}

fn should_remove(image: &UnusedImage, to_free: u64, config: &GcConfig) -> bool {
    let expired = !config.image_maximum_gc_age.is_zero() && image.idle >= config.image_maximum_gc_age;
    image.idle >= config.minimum_image_ttl_duration && (expired || to_free > 0)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::testing::settings;

    #[test]
    fn images_are_removed_from_the_high_threshold_down_to_the_low_one() {
        let to_free = |available, flags| bytes_to_free(Availability { available, capacity: 1000 }, &settings(flags));
        assert_eq!([to_free(151, &[]), to_free(150, &[]), to_free(0, &[])], [0, 50, 200]);
        assert_eq!(to_free(0, &[("image-gc-high-threshold", "100")]), 0);
        assert_eq!(to_free(400, &[("image-gc-high-threshold", "50")]), 100);
    }

    #[test]
    fn a_recently_used_image_stays_and_an_expired_one_is_removed_even_with_free_disk() {
        let config = settings(&[("image-maximum-gc-age", "1h")]);
        let is_removed = |(seconds, to_free)| {
            should_remove(
                &UnusedImage { image: Default::default(), idle: Duration::from_secs(seconds) },
                to_free,
                &config,
            )
        };
        assert_eq!([(119, 1), (120, 1), (120, 0), (3600, 0)].map(is_removed), [false, true, false, true]);
    }
}
