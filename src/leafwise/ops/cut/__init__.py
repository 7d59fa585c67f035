"""Operations that split one tree into several trees along an axis."""
