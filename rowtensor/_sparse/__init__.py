"""The sparse values, RowTensor and COOTensor, and their arithmetic."""
