//! Fetches the next tile from memory while the kernels work on this one.
//!
//! A tile is a short piece of each of many rows, which the hardware does not foresee. Asking for
//! all of it at once would stall until it came. So kernels report their progress, and the requests
//! are spread evenly over as much work as the last tile took.

/// Bytes in a cache line.
pub(crate) const LINE: usize = 64;

/// Fractions of a line that the pace is counted in.
const PARTS: usize = 1 << 16;

#[derive(Default)]
pub(crate) struct Prefetcher<'a> {
    pieces: Vec<&'a [u8]>,
    next_piece: usize,
    current: &'a [u8],
    /// Parts of a line to fetch for each operation.
    pace: usize,
    /// Parts of a line that are due.
    due: usize,
    operations: usize,
}

impl<'a> Prefetcher<'a> {
    /// Replaces what is to be fetched.
    #[inline]
    pub fn aim(&mut self, pieces: impl Iterator<Item = &'a [u8]>) {
        self.pieces.clear();
        self.pieces.extend(pieces);
        let lines = self.pieces.len() * self.pieces.first().map_or(0, |p| p.len().div_ceil(LINE));
        // A little fast, so that the last lines have arrived when they are needed.
        self.pace = (lines + lines / 8) * PARTS / self.operations.max(lines).max(1);
        (self.next_piece, self.current, self.due, self.operations) = (0, &[], 0, 0);
    }

    /// Reports that about this many vector operations were done.
    #[inline(always)]
    pub fn advance(&mut self, operations: usize) {
        self.operations += operations;
        self.due += operations * self.pace;
        let (mut lines, mut current) = (self.due / PARTS, self.current);
        self.due %= PARTS;
        while lines > 0 {
            if current.is_empty() {
                let Some(piece) = self.pieces.get(self.next_piece) else { break };
                (current, self.next_piece) = (piece, self.next_piece + 1);
            }
            let count = lines.min(current.len().div_ceil(LINE));
            // A piece's first line came with the piece before, unless it is aligned.
            let last_byte = current.as_ptr().wrapping_add(LINE - 1);
            (0..count).for_each(|line| fetch(last_byte.wrapping_add(line * LINE)));
            (current, lines) = (current.get(count * LINE..).unwrap_or_default(), lines - count);
        }
        self.current = current;
    }
}

/// Asks for all of a short piece at once.
#[inline(always)]
pub(crate) fn fetch_now(piece: &[u8]) {
    piece.iter().step_by(LINE).for_each(|byte| fetch(byte));
}

#[inline(always)]
#[allow(unsafe_code, unused_variables)]
fn fetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing and never faults, and x86-64 always has SSE.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch reads nothing and never faults, and every AArch64 processor has it.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}
