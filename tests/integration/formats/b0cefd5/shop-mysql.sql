CREATE TABLE `items` (
  `sold` int(11) DEFAULT NULL
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci;
INSERT INTO `items` VALUES
(1);
CREATE TABLE `txcoord_applied` (
  `store_id` varbinary(50) NOT NULL,
  `transaction_id` varbinary(50) NOT NULL,
  PRIMARY KEY (`store_id`,`transaction_id`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci;
CREATE TABLE `txcoord_stores` (
  `name` varbinary(256) NOT NULL,
  `version` int(11) NOT NULL,
  `seed` varbinary(256) NOT NULL,
  `store_position` bigint(20) NOT NULL DEFAULT 0,
  `flushes` bigint(20) NOT NULL DEFAULT 0,
  `log_id` varbinary(256) NOT NULL DEFAULT '',
  `epoch_id` varbinary(256) NOT NULL DEFAULT '',
  `log_position` bigint(20) NOT NULL DEFAULT 0,
  PRIMARY KEY (`name`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci;
INSERT INTO `txcoord_stores` VALUES
(0x6D7973716C,1,0x3134343864343231656363343764623735653563663336376534323739633061,1,10,0x38353133303961653563346362363731,0x33373163306463393963633263373839,18);
