layout: RGGB
black: 128
white: 4095
white_balance: [2.1, 1, 1.7]
noise: [0.0001, 0.0000001]
