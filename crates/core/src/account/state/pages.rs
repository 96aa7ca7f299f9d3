//! Paged lists of grants, which bound the memory that one insertion or removal moves.

use std::mem;

use super::grant::Grant;

const PAGE_SIZE: usize = 256;

/// Grants sorted by serial. No page is empty.
#[derive(Clone, Default)]
pub struct Pages(Vec<Box<[Grant]>>);

/// Serials sorted by a key of their grants. No page is empty.
#[derive(Clone, Default)]
pub struct SortedSerials(Vec<Vec<u32>>);

/// Returns the index of `serial` in `page`, or `Err` with its insertion index.
#[inline]
pub fn position(page: &[Grant], serial: u32) -> Result<usize, usize> {
    // Serials are dense until a grant is purged, so try the direct index first.
    let guess = serial as usize % PAGE_SIZE;
    match page.get(guess) {
        Some(grant) if grant.serial == serial => Ok(guess),
        _ => page.binary_search_by_key(&serial, |grant| grant.serial),
    }
}

/// Lets `change` resize `page`, which keeps no spare capacity.
pub fn resize<T>(page: &mut Box<[Grant]>, change: impl FnOnce(&mut Vec<Grant>) -> T) -> T {
    let mut grants = mem::take(page).into_vec();
    let result = change(&mut grants);
    *page = grants.into();
    result
}

pub fn insert(page: &mut Box<[Grant]>, grant: Grant) {
    let (Ok(index) | Err(index)) = position(page, grant.serial);
    resize(page, |grants| {
        grants.reserve_exact(1);
        grants.insert(index, grant);
    });
}

impl Pages {
    pub fn pages(&self) -> &[Box<[Grant]>] {
        &self.0
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Grant> {
        self.0.iter_mut().flatten()
    }

    #[inline]
    pub fn get(&self, serial: u32) -> Option<&Grant> {
        let page = self.0.get(self.page_of(serial))?;
        page.get(position(page, serial).ok()?)
    }

    #[inline]
    pub fn get_mut(&mut self, serial: u32) -> Option<&mut Grant> {
        let number = self.page_of(serial);
        let page = self.0.get_mut(number)?;
        page.get_mut(position(page, serial).ok()?)
    }

    pub fn insert(&mut self, grant: Grant) {
        let number = self.page_of(grant.serial);
        let Some(page) = self.0.get_mut(number) else {
            return self.0.push(Box::new([grant]));
        };
        insert(page, grant);
        if page.len() > PAGE_SIZE {
            let rest = resize(page, |grants| grants.split_off(PAGE_SIZE));
            self.0.insert(number.saturating_add(1), rest.into());
        }
    }

    pub fn remove(&mut self, serial: u32) {
        let number = self.page_of(serial);
        let Some(page) = self.0.get_mut(number) else {
            return;
        };
        resize(page, |grants| grants.retain(|grant| grant.serial != serial));
        if page.is_empty() {
            self.0.remove(number);
        }
    }

    /// Returns the index of the last page that starts at or before `serial`, or 0.
    #[inline]
    fn page_of(&self, serial: u32) -> usize {
        let first = |page: &[Grant]| page.first().map(|grant| grant.serial);
        let guess = serial as usize / PAGE_SIZE;
        let covers = |page: &[Grant]| {
            first(page) <= Some(serial) && page.last().is_some_and(|last| serial <= last.serial)
        };
        if self.0.get(guess).is_some_and(|page| covers(page)) {
            return guess;
        }
        self.0
            .partition_point(|page| first(page) <= Some(serial))
            .saturating_sub(1)
    }
}

impl SortedSerials {
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = u32> {
        self.0.iter().flatten().copied()
    }

    /// Iterates from the first serial for which `is_before` is false.
    pub fn iter_from(&self, is_before: impl Fn(u32) -> bool) -> impl Iterator<Item = u32> {
        let (number, index) = self.locate(is_before);
        self.0.iter().skip(number).flatten().skip(index).copied()
    }

    pub fn insert(&mut self, serial: u32, is_before: impl Fn(u32) -> bool) {
        let (number, index) = self.locate(is_before);
        let Some(page) = self.0.get_mut(number) else {
            return self.0.push(vec![serial]);
        };
        page.insert(index, serial);
        if page.len() == 4 * PAGE_SIZE {
            let rest = page.split_off(2 * PAGE_SIZE);
            page.shrink_to_fit();
            self.0.insert(number.saturating_add(1), rest);
        }
    }

    pub fn remove(&mut self, serial: u32, is_before: impl Fn(u32) -> bool) {
        let (number, index) = self.locate(is_before);
        let Some(page) = self
            .0
            .get_mut(number)
            .filter(|page| page.get(index) == Some(&serial))
        else {
            return;
        };
        page.remove(index);
        if page.is_empty() {
            self.0.remove(number);
        }
    }

    fn locate(&self, is_before: impl Fn(u32) -> bool) -> (usize, usize) {
        let all_but_last = self.0.split_last().map_or(&[][..], |(_, others)| others);
        let number =
            all_but_last.partition_point(|page| page.last().is_some_and(|last| is_before(*last)));
        let page = self.0.get(number).map_or(&[][..], Vec::as_slice);
        (number, page.partition_point(|serial| is_before(*serial)))
    }
}
