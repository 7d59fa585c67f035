"""Operations that read, write or select rows by an index or a condition."""
