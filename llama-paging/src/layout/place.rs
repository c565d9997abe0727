//! Where memory is, and the sums that bounds apply to.

use std::iter::Sum;
use std::ops::{Add, Index};

/// Where a kind of memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Host,
    /// On a device that draws on the system's RAM.
    SharedDevice,
    /// On a device with memory of its own.
    Card,
}

/// A sum of memory that can have a bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pool {
    Device,
    /// All that comes out of the system's RAM.
    Ram,
    Total,
}

impl Pool {
    /// The total is last, since what is freed from either of the others may be freed from it too.
    pub const ALL: [Self; 3] = [Self::Device, Self::Ram, Self::Total];

    pub fn holds(self, place: Place) -> bool {
        !matches!((self, place), (Self::Device, Place::Host) | (Self::Ram, Place::Card))
    }
}

/// An amount of memory, in each pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Footprint([u64; 3]);

impl Footprint {
    pub fn of(place: Place, bytes: u64) -> Self {
        Self(Pool::ALL.map(|pool| if pool.holds(place) { bytes } else { 0 }))
    }

    pub fn on_host(bytes: u64) -> Self {
        Self::of(Place::Host, bytes)
    }

    pub fn map(self, change: impl Fn(u64) -> u64) -> Self {
        Self(self.0.map(change))
    }

    /// The larger in each pool.
    pub fn max(self, other: Self) -> Self {
        Self(Pool::ALL.map(|pool| self[pool].max(other[pool])))
    }
}

impl Index<Pool> for Footprint {
    type Output = u64;

    fn index(&self, pool: Pool) -> &u64 {
        &self.0[pool as usize]
    }
}

impl Add for Footprint {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(Pool::ALL.map(|pool| self[pool] + other[pool]))
    }
}

impl Sum for Footprint {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Self::add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_takes_no_ram_and_a_shared_device_counts_in_every_pool() {
        let parts = [(Place::Host, 1), (Place::SharedDevice, 10), (Place::Card, 100)];
        let sum: Footprint = parts.into_iter().map(|(place, bytes)| Footprint::of(place, bytes)).sum();
        assert_eq!([Pool::Device, Pool::Ram, Pool::Total].map(|pool| sum[pool]), [110, 11, 111]);
    }
}
