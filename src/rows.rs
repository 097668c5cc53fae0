//! Borrowed views of the clients' updates: one row a client, cut into layers.

use std::ops::Range;
use std::sync::Arc;

use crate::element::{Dtype, Element, with_decoder};
use crate::error::{Result, require, try_collect};
use crate::stored::StoredFile;

/// Each axis that is kept has two values or more, and an array has fewer than 2^64.
const MAX_AXES: usize = 64;

/// Inner axes with up to so many values between them are gathered through a table.
const TABLED_VALUES: usize = 64;

/// One dimension of an array.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    /// Values along it.
    pub len: usize,
    /// Bytes from one to the next.
    pub stride: isize,
}

/// Values of any type, alignment and layout, read in row-major order.
#[derive(Clone, Debug)]
pub struct Array<'a> {
    bytes: &'a [u8],
    first: usize,
    dtype: Dtype,
    swapped: bool,
    /// Innermost first; empty when the values lie back to back.
    axes: Box<[Axis]>,
    /// Where the values are if they are not in `bytes`.
    in_file: Option<Box<FilePart>>,
}

/// Values that lie back to back in a file.
#[derive(Clone, Debug)]
pub(crate) struct FilePart {
    pub file: Arc<StoredFile>,
    pub offset: u64,
    pub dtype: Dtype,
    swapped: bool,
}

impl<'a> Array<'a> {
    /// A view whose first value is at `bytes[first]`, with `axes` outermost first. `swapped`
    /// means the other byte order. Reading panics if the axes lead outside `bytes`.
    pub fn new(
        bytes: &'a [u8],
        first: usize,
        dtype: Dtype,
        swapped: bool,
        axes: impl DoubleEndedIterator<Item = Axis> + Clone,
    ) -> Self {
        let inner_first = axes.rev().filter(|axis| axis.len != 1);
        let dense = inner_first.clone().try_fold(dtype.size() as isize, |step, axis| {
            (axis.stride == step).then(|| step * axis.len as isize)
        });
        let mut merged: Vec<Axis> = Vec::new();
        for axis in inner_first.filter(|_| dense.is_none()) {
            match merged.last_mut() {
                Some(inner) if inner.stride * inner.len as isize == axis.stride => {
                    inner.len *= axis.len;
                }
                _ => merged.push(axis),
            }
        }
        Self { bytes, first, dtype, swapped, axes: merged.into(), in_file: None }
    }

    /// Values that lie back to back in a file, from `offset` on. If the file changes, or does not
    /// hold them all, that is its row's [`crate::Flaw`].
    pub fn in_file(file: Arc<StoredFile>, offset: u64, dtype: Dtype, swapped: bool) -> Self {
        let in_file = Some(Box::new(FilePart { file, offset, dtype, swapped }));
        Self { in_file, ..Self::new(&[], 0, dtype, swapped, std::iter::empty()) }
    }

    /// A view of a slice.
    pub fn from_slice<T: Element>(values: &'a [T]) -> Self {
        Self::new(bytemuck::cast_slice(values), 0, T::DTYPE, false, std::iter::empty())
    }
}

/// One client's part of a layer.
#[derive(Clone, Copy)]
pub(crate) struct RowView<'a> {
    array: &'a Array<'a>,
    first: usize,
}

impl<'a> RowView<'a> {
    #[inline]
    pub fn dtype(self) -> Dtype {
        self.array.dtype
    }

    /// The bytes of `columns`, if they lie back to back in memory, in this machine's byte order.
    #[inline]
    pub fn dense(self, columns: &Range<usize>) -> Option<&'a [u8]> {
        let Array { bytes, dtype, swapped, axes, in_file, .. } = self.array;
        let at = |column| self.first.wrapping_add(column * dtype.size());
        let is_dense = axes.is_empty() && !swapped && in_file.is_none();
        is_dense.then(|| &bytes[at(columns.start)..at(columns.end)])
    }

    /// Fills `out` with the values from column `start` on, whatever their type and layout.
    #[inline]
    pub fn gather<T>(self, start: usize, mut out: &mut [T], cast: impl Fn(f64) -> T) {
        let Array { bytes, dtype, swapped, axes, .. } = self.array;
        let whole = [Axis { len: usize::MAX, stride: dtype.size() as isize }];
        let axes = if axes.is_empty() { &whole } else { &axes[..] };
        // Short inner axes, such as a convolution's, count as one with a table of its offsets.
        let (mut table, mut table_len, mut tabled) = ([0; TABLED_VALUES], 1, 0);
        while let Some(axis) = axes.get(tabled).filter(|axis| axis.len <= TABLED_VALUES / table_len)
        {
            for at in table_len..table_len * axis.len {
                table[at] = table[at - table_len] + axis.stride;
            }
            (table_len, tabled) = (table_len * axis.len, tabled + 1);
        }
        let (inner, outer) = axes.split_at(tabled.max(1));
        let run_len = if tabled > 0 { table_len } else { inner[0].len };
        // The place along each outer axis, innermost first, moved on like an odometer.
        let (mut first, mut places) = (self.first, [0; MAX_AXES]);
        let (mut skipped, mut rest) = (start % run_len, start / run_len);
        for (axis, place) in outer.iter().zip(&mut places) {
            (*place, rest) = (rest % axis.len, rest / axis.len);
            first = first.wrapping_add_signed(*place as isize * axis.stride);
        }
        with_decoder!(*dtype, *swapped, |decode| while !out.is_empty() {
            let (run, later) = out.split_at_mut(out.len().min(run_len - skipped));
            let read = |offset: isize| cast(decode(&bytes[first.wrapping_add_signed(offset)..]));
            if tabled > 0 {
                run.iter_mut().zip(&table[skipped..]).for_each(|(value, &at)| *value = read(at));
            } else {
                let offsets = (skipped..).map(|at| at as isize * inner[0].stride);
                run.iter_mut().zip(offsets).for_each(|(value, at)| *value = read(at));
            }
            (out, skipped) = (later, 0);
            for (axis, place) in outer.iter().zip(&mut places) {
                (first, *place) = (first.wrapping_add_signed(axis.stride), *place + 1);
                if *place < axis.len {
                    break;
                }
                (first, *place) =
                    (first.wrapping_add_signed(-(axis.len as isize) * axis.stride), 0);
            }
        });
    }
}

/// Rows that share one array, a fixed number of bytes apart.
#[derive(Clone, Debug)]
pub struct Stack<'a> {
    /// The first row, over bytes that span them all.
    pub first: Array<'a>,
    /// The axis along which the rows lie.
    pub clients: Axis,
}

/// The same entry of every client's update.
#[derive(Clone, Debug)]
pub struct Layer<'a> {
    /// Values a client.
    pub len: usize,
    /// The float type of the result. Rows of another type are cast to it as they are read.
    pub dtype: Dtype,
    /// The leading rows, if they come as one array.
    pub stack: Option<Stack<'a>>,
    /// The other rows. A row that is `None` must be listed as unusable in the round.
    pub rows: Vec<Option<Array<'a>>>,
}

impl<'a> Layer<'a> {
    /// A layer with one slice a client.
    pub fn from_rows<T: Element>(rows: &'a [impl AsRef<[T]>]) -> Result<Self> {
        let len = rows.first().map_or(0, |row| row.as_ref().len());
        for (client, row) in rows.iter().enumerate() {
            let found = row.as_ref().len();
            require!(found == len, "row {client} has {found} values, but row 0 has {len}");
        }
        let rows = try_collect(rows.iter().map(|row| Some(Array::from_slice(row.as_ref()))))?;
        Ok(Self { len, dtype: T::DTYPE, stack: None, rows })
    }

    fn stacked(&self) -> usize {
        self.stack.as_ref().map_or(0, |stack| stack.clients.len)
    }

    pub(crate) fn has_row(&self, row: usize) -> bool {
        row.checked_sub(self.stacked())
            .is_none_or(|listed| matches!(self.rows.get(listed), Some(Some(_))))
    }

    pub(crate) fn has_files(&self) -> bool {
        self.rows.iter().flatten().any(|array| array.in_file.is_some())
    }

    pub(crate) fn file_of(&self, row: usize) -> Option<&FilePart> {
        self.rows.get(row.checked_sub(self.stacked())?)?.as_ref()?.in_file.as_deref()
    }

    /// A copy that lacks the rows in files until they are staged.
    pub(crate) fn without_files(&self) -> Result<Self> {
        let in_memory =
            |row: &Option<Array<'a>>| row.as_ref().filter(|a| a.in_file.is_none()).cloned();
        let rows = try_collect(self.rows.iter().map(in_memory))?;
        Ok(Self { len: self.len, dtype: self.dtype, stack: self.stack.clone(), rows })
    }

    /// Stands in for a row in a file with its `bytes` from the `start`-th on.
    pub(crate) fn stage(&mut self, row: usize, part: &FilePart, bytes: &'a [u8], start: usize) {
        // Columns keep their numbers, so the row's first value lies before the bytes.
        let array =
            Array::new(bytes, start.wrapping_neg(), part.dtype, part.swapped, [].into_iter());
        let listed = row - self.stacked();
        self.rows[listed] = Some(array);
    }

    #[inline]
    pub(crate) fn row(&self, row: usize) -> RowView<'_> {
        match &self.stack {
            Some(Stack { first: array, clients }) if row < clients.len => {
                let first = array.first.wrapping_add_signed(row as isize * clients.stride);
                RowView { array, first }
            }
            _ => {
                let array = self.rows[row - self.stacked()].as_ref().expect("checked by the pass");
                RowView { array, first: array.first }
            }
        }
    }
}
