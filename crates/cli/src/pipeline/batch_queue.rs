//! Batches that wait to be processed, and the bisection of those that fail.

/// The last batch pushed is the first popped.
pub struct BatchQueue<T>(Vec<Vec<T>>);

impl<T> BatchQueue<T> {
    /// `batches` are popped in their order.
    pub fn new(batches: impl IntoIterator<Item = Vec<T>, IntoIter: DoubleEndedIterator>) -> Self {
        Self(batches.into_iter().rev().collect())
    }

    pub fn push(&mut self, batch: Vec<T>) {
        if !batch.is_empty() {
            self.0.push(batch);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn pop(&mut self) -> Option<Vec<T>> {
        self.0.pop()
    }

    /// Handles an error of [`Scope::Batch`](crate::error::Scope::Batch). Queues both halves of
    /// `failed` for a retry or, once it is down to one item, returns that as the cause.
    pub fn bisect(&mut self, mut failed: Vec<T>) -> Option<T> {
        if failed.len() <= 1 {
            return failed.pop();
        }
        self.push(failed.split_off(failed.len() / 2));
        self.push(failed);
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bisection_isolates_failing_items_and_preserves_order() {
        let mut queue = BatchQueue::new([Vec::from_iter(0..7), Vec::from_iter(7..10)]);
        let (mut processed, mut isolated) = (Vec::new(), Vec::new());
        while let Some(batch) = queue.pop() {
            if batch.iter().any(|item| item % 4 == 0) {
                isolated.extend(queue.bisect(batch));
            } else {
                processed.extend(batch);
            }
        }
        assert_eq!(isolated, [0, 4, 8]);
        assert_eq!(processed, [1, 2, 3, 5, 6, 7, 9]);
    }
}
