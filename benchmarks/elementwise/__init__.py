"""Operations that jbs leaves to XLA."""
