"""Operations that change or report the shapes of a tree's leaves."""
