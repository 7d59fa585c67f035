"""Operations that convert, copy or create the arrays of a tree."""
