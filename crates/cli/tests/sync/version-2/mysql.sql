-- A dump of the tables that release 0.3.0 made and filled.
CREATE TABLE `quota_accounts` (
  `account` varchar(380) CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin NOT NULL,
  `raw_key` longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_ai_ci,
  `life` bigint NOT NULL,
  `source` varchar(380) CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin NOT NULL,
  `loaded` bigint NOT NULL,
  `remember` bigint NOT NULL,
  `idle` bigint NOT NULL,
  PRIMARY KEY (`account`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_unicode_ci ROW_FORMAT=DYNAMIC;
INSERT INTO `quota_accounts` VALUES ('ada',NULL,8285347596565011206,'',0,3600,0),('bob',NULL,8285347596565011210,'',0,3600,0),('eve',NULL,8285347596565011214,'',0,3600,0);
CREATE TABLE `quota_corrections` (
  `account` varchar(380) CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin NOT NULL,
  `id` varchar(380) CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin NOT NULL,
  `at` datetime(3) NOT NULL,
  `grant_name` varchar(380) CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin NOT NULL,
  `period` bigint NOT NULL,
  `total_before` bigint DEFAULT NULL,
  `used_before` bigint DEFAULT NULL,
  `total_after` bigint NOT NULL,
  `used_after` bigint NOT NULL,
  PRIMARY KEY (`account`,`id`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_unicode_ci ROW_FORMAT=DYNAMIC;
CREATE TABLE `quota_entries` (
  `account` varchar(380) CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin NOT NULL,
  `kind` varchar(6) CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin NOT NULL,
  `request_id` varchar(380) CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin NOT NULL,
  `amount` bigint NOT NULL,
  `at` datetime(3) NOT NULL,
  `parts` json NOT NULL,
  `labels` json DEFAULT NULL,
  PRIMARY KEY (`account`,`request_id`,`kind`,`amount`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_unicode_ci ROW_FORMAT=DYNAMIC;
INSERT INTO `quota_entries` VALUES ('ada','charge','a',1200,'2027-01-10 10:58:40.361','[[\"plan\", 1700000000, 1000], [\"pack\", 0, 200]]',NULL),('bob','charge','a',1200,'2027-01-10 10:58:40.362','[[\"plan\", 1700000000, 1000], [\"pack\", 0, 200]]',NULL),('eve','charge','a',1200,'2027-01-10 10:58:40.362','[[\"plan\", 1700000000, 1000], [\"pack\", 0, 200]]',NULL);
CREATE TABLE `quota_grants` (
  `account` varchar(380) CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin NOT NULL,
  `grant_name` varchar(380) CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin NOT NULL,
  `raw_name` longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_ai_ci,
  `version` bigint NOT NULL,
  `total` bigint NOT NULL,
  `priority` bigint NOT NULL,
  `starts` longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_ai_ci,
  `ends` bigint DEFAULT NULL,
  `renews` longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_ai_ci,
  `soft` bigint NOT NULL,
  `rollover` bigint DEFAULT NULL,
  `carried` bigint NOT NULL,
  `period` bigint NOT NULL,
  `base` bigint DEFAULT NULL,
  `stated_ms` bigint NOT NULL,
  PRIMARY KEY (`account`,`grant_name`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_unicode_ci ROW_FORMAT=DYNAMIC;
INSERT INTO `quota_grants` VALUES ('ada','pack',NULL,0,5000,0,NULL,NULL,NULL,0,NULL,0,0,100,1799578720361),('ada','plan',NULL,0,1000,0,'2023-11-14T22:13:20+00:00',NULL,'1200 MONTH',0,NULL,0,1700000000,0,1799578720361),('bob','pack',NULL,0,5000,0,NULL,NULL,NULL,0,NULL,0,0,100,1799578720362),('bob','plan',NULL,0,1000,0,'2023-11-14T22:13:20+00:00',NULL,'1200 MONTH',0,NULL,0,1700000000,0,1799578720362),('eve','pack',NULL,0,5000,0,NULL,NULL,NULL,0,NULL,0,0,100,1799578720362),('eve','plan',NULL,0,1000,0,'2023-11-14T22:13:20+00:00',NULL,'1200 MONTH',0,NULL,0,1700000000,0,1799578720362);
CREATE TABLE `quota_lives` (
  `account` varchar(380) CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin NOT NULL,
  `life` bigint NOT NULL,
  PRIMARY KEY (`account`,`life`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_unicode_ci ROW_FORMAT=DYNAMIC;
INSERT INTO `quota_lives` VALUES ('ada',8285347596565011206),('bob',8285347596565011210),('eve',8285347596565011214);
CREATE TABLE `quota_pruned` (
  `account` varchar(380) CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin NOT NULL,
  `up_to_ms` bigint NOT NULL,
  PRIMARY KEY (`account`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_unicode_ci ROW_FORMAT=DYNAMIC;
CREATE TABLE `quota_runs` (
  `run` bigint NOT NULL,
  `commits` bigint NOT NULL,
  `seen` bigint NOT NULL,
  PRIMARY KEY (`run`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_unicode_ci ROW_FORMAT=DYNAMIC;
INSERT INTO `quota_runs` VALUES (1862779768591968822,1,0);
CREATE TABLE `quota_schema` (
  `version` bigint NOT NULL,
  PRIMARY KEY (`version`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_unicode_ci ROW_FORMAT=DYNAMIC;
INSERT INTO `quota_schema` VALUES (2);
CREATE TABLE `quota_shapes` (
  `shape` varchar(380) CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin NOT NULL,
  `pattern` longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_ai_ci NOT NULL,
  PRIMARY KEY (`shape`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_unicode_ci ROW_FORMAT=DYNAMIC;
CREATE TABLE `quota_usage` (
  `account` varchar(380) CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin NOT NULL,
  `grant_name` varchar(380) CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin NOT NULL,
  `period` bigint NOT NULL,
  `used` bigint NOT NULL,
  PRIMARY KEY (`account`,`grant_name`,`period`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_unicode_ci ROW_FORMAT=DYNAMIC;
INSERT INTO `quota_usage` VALUES ('ada','pack',0,200),('ada','plan',1700000000,1000),('bob','pack',0,200),('bob','plan',1700000000,1000),('eve','pack',0,200),('eve','plan',1700000000,1000);
