//! Sort keys: the bits of floats, changed so that they order as integers.

use fearless_simd::prelude::*;

/// How a sorting network treats the lanes of a vector.
pub(crate) trait Keys {
    /// Eight bytes of keys that sort after those of every finite value.
    const LAST: u64;
    /// The sign bits in eight bytes of values.
    const SIGNS: u64;

    /// Whether values that are not finite sort to the ends, and are not lost.
    fn sorts_flaws<S: Simd>() -> bool;

    /// Turns values into keys, and keys back into values.
    fn toggle<S: Simd>(values: S::u8s) -> S::u8s;

    /// The lower and the higher key of each lane.
    fn order<S: Simd>(a: S::u8s, b: S::u8s) -> [S::u8s; 2];

    /// The larger magnitudes of `peak` and `values`, as bits without their signs.
    fn raise<S: Simd>(peak: S::u8s, values: S::u8s) -> S::u8s;

    #[inline(always)]
    fn last<S: Simd>(simd: S) -> S::u8s {
        S::u64s::splat(simd, Self::LAST).bitcast()
    }

    /// Keys that sort before those of every finite value: the last ones' values, negated.
    #[inline(always)]
    fn first<S: Simd>(simd: S) -> S::u8s {
        Self::toggle::<S>(S::u64s::splat(simd, Self::LAST | Self::SIGNS).bitcast())
    }
}

/// float16 and bfloat16, which sort alike, and twice as many to a vector as their `f32` values.
pub(crate) struct Halves;

/// Sorts on integer keys from vectors of `$bytes` up, the sizes that have an integer minimum:
/// AMD runs twice as many of those a cycle as of the float ones.
macro_rules! keys {
    ($type:ty, $floats:ident, $ints:ident, $int:ty, $words:ident, $bytes:expr, $last:expr, $magnitude:expr) => {
        impl Keys for $type {
            const LAST: u64 = $last;
            const SIGNS: u64 = (u64::MAX / (u64::MAX >> (64 - <$int>::BITS))) << (<$int>::BITS - 1);

            #[inline(always)]
            fn sorts_flaws<S: Simd>() -> bool {
                S::u8s::LEN >= $bytes
            }

            #[inline(always)]
            fn toggle<S: Simd>(values: S::u8s) -> S::u8s {
                if S::u8s::LEN < $bytes {
                    return values;
                }
                let bits: S::$ints = values.bitcast();
                (bits ^ ((bits >> (<$int>::BITS - 1)) & <$int>::MAX)).bitcast()
            }

            #[inline(always)]
            fn order<S: Simd>(a: S::u8s, b: S::u8s) -> [S::u8s; 2] {
                if S::u8s::LEN < $bytes {
                    let (a, b): (S::$floats, S::$floats) = (a.bitcast(), b.bitcast());
                    return [a.min(b).bitcast(), b.max(a).bitcast()];
                }
                let (a, b): (S::$ints, S::$ints) = (a.bitcast(), b.bitcast());
                [a.min(b).bitcast(), a.max(b).bitcast()]
            }

            #[inline(always)]
            fn raise<S: Simd>(peak: S::u8s, values: S::u8s) -> S::u8s {
                let mask: S::$words = S::u64s::splat(peak.token(), $magnitude).bitcast();
                peak.bitcast::<S::$words>().max(values.bitcast::<S::$words>() & mask).bitcast()
            }
        }
    };
}

keys!(Halves, i16s, i16s, i16, i16s, 16, 0x7fff_7fff_7fff_7fff, 0x7fff_7fff_7fff_7fff);
keys!(f32, f32s, i32s, i32, u32s, 32, 0x7f80_0000_7f80_0000, 0x7fff_ffff_7fff_ffff);
keys!(f64, f64s, i64s, i64, u32s, 64, f64::INFINITY.to_bits(), 0x7fff_ffff_0000_0000);
