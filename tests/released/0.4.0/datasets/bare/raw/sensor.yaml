{layout: RGGB, black: 128, white: 4095}
