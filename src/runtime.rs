//! How a call runs: its instruction set, its threads, and whether it should stop.

use fearless_simd::Level;
use rayon::prelude::*;

use crate::error::{Error, Result, try_with_capacity};

/// A SIMD instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct InstructionSet {
    name: &'static str,
    pub(crate) level: Level,
}

impl InstructionSet {
    /// Every name, lowest first. `baseline` is SSE2 on x86-64 and NEON on AArch64.
    pub const NAMES: [&str; 3] = ["baseline", "avx2", "avx512"];

    /// The set that every processor of this architecture has.
    pub const BASELINE: Self = Self { name: Self::NAMES[0], level: Level::baseline() };

    /// The sets that this processor has, lowest first.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        let higher =
            [Level::new().as_avx2().map(Level::Avx2), Level::new().as_avx512().map(Level::Avx512)];
        #[cfg(not(target_arch = "x86_64"))]
        let higher = [None, None];
        let named = Self::NAMES[1..].iter().zip(higher);
        let found = named.filter_map(|(name, level)| Some(Self { name, level: level? }));
        std::iter::once(Self::BASELINE).chain(found).collect()
    }

    /// One of [`Self::NAMES`].
    pub fn name(self) -> &'static str {
        self.name
    }
}

/// Evaluates `$body` with `$simd` bound to the set's token. Unlike `fearless_simd::dispatch!`
/// it leaves out SSE4.2, which would add a copy of every kernel for no gain.
macro_rules! with_simd {
    ($set:expr, |$simd:ident| $body:expr) => {
        match $set.level {
            #[cfg(target_arch = "x86_64")]
            fearless_simd::Level::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            fearless_simd::Level::Avx2($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            level => {
                let $simd = level.as_sse2().expect("x86-64 has SSE2");
                $body
            }
            #[cfg(not(target_arch = "x86_64"))]
            level => fearless_simd::dispatch!(level, $simd => $body),
        }
    };
}
pub(crate) use with_simd;

/// The resources of one call. Results do not depend on `parallel` or on the number of threads.
#[derive(Clone, Copy)]
pub struct Runtime<'a> {
    /// The kernels to use.
    pub instructions: InstructionSet,
    /// Whether to use the current rayon pool. If not, rayon is never touched.
    pub parallel: bool,
    /// Polled often, from any thread; `true` ends the call with [`Error::Interrupted`].
    pub interrupted: &'a (dyn Fn() -> bool + Sync),
}

impl Default for Runtime<'_> {
    fn default() -> Self {
        let instructions = InstructionSet::available().pop().unwrap_or(InstructionSet::BASELINE);
        Self { instructions, parallel: true, interrupted: &|| false }
    }
}

impl Runtime<'_> {
    pub(crate) fn poll(&self) -> Result<()> {
        if (self.interrupted)() { Err(Error::Interrupted) } else { Ok(()) }
    }

    /// Polls now and then in a loop of very short steps.
    pub(crate) fn poll_every(&self, step: usize) -> Result<()> {
        if step % 1024 == 1023 { self.poll() } else { Ok(()) }
    }

    pub(crate) fn join<A: Send, B: Send>(
        &self,
        a: impl FnOnce() -> A + Send,
        b: impl FnOnce() -> B + Send,
    ) -> (A, B) {
        if self.parallel { rayon::join(a, b) } else { (a(), b()) }
    }

    /// `job` of each part of `items` with up to `part` of them, reduced in order by `merge`.
    pub(crate) fn fold_parts<T: Send, R: Send>(
        &self,
        items: &mut [T],
        part: usize,
        job: &(impl Fn(&mut [T]) -> R + Sync),
        merge: fn(R, R) -> R,
    ) -> R {
        if items.len() <= part {
            return job(items);
        }
        let (first, second) = items.split_at_mut(items.len() / 2);
        let (first, second) = self.join(
            || self.fold_parts(first, part, job, merge),
            || self.fold_parts(second, part, job, merge),
        );
        merge(first, second)
    }

    /// Runs `job` on each chunk of `items` with its position, on any threads.
    pub(crate) fn for_each_chunk<T: Send>(
        &self,
        items: &mut [T],
        len: usize,
        job: &(dyn Fn(usize, &mut [T]) + Sync),
    ) -> Result<()> {
        if items.len() <= len {
            job(0, items);
            return Ok(());
        }
        let polled = |(at, chunk)| self.poll().map(|()| job(at, chunk));
        if self.parallel {
            items.par_chunks_mut(len).enumerate().try_for_each(polled)
        } else {
            items.chunks_mut(len).enumerate().try_for_each(polled)
        }
    }

    /// `job(0), job(1), ...` in order, computed on any threads.
    pub(crate) fn map<T: Send>(
        &self,
        count: usize,
        job: &(dyn Fn(usize) -> Result<T> + Sync),
    ) -> Result<Vec<T>> {
        // A few jobs are either short, where polling would show, or poll for themselves.
        let polled =
            |index| if count > 64 { self.poll().and_then(|()| job(index)) } else { job(index) };
        if self.parallel && count > 1 {
            return (0..count).into_par_iter().with_max_len(1).map(polled).collect();
        }
        let mut results = try_with_capacity(count)?;
        for index in 0..count {
            results.push(polled(index)?);
        }
        Ok(results)
    }
}
