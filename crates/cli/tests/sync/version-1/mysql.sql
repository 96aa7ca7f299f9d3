-- A dump of the tables that release 0.2.0 made and filled.
CREATE TABLE `quota_entries` (
  `account` varchar(380) COLLATE utf8mb4_0900_bin NOT NULL,
  `kind` varchar(6) COLLATE utf8mb4_0900_bin NOT NULL,
  `request_id` varchar(380) COLLATE utf8mb4_0900_bin NOT NULL,
  `amount` bigint NOT NULL,
  `at` datetime(3) NOT NULL,
  `parts` json NOT NULL,
  PRIMARY KEY (`account`,`request_id`,`kind`,`amount`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_0900_bin ROW_FORMAT=DYNAMIC;
INSERT INTO `quota_entries` VALUES ('quota:remain:7:1','charge','a',15,'2027-01-04 13:48:46.730','[[\"quota\", 0, 15]]');
INSERT INTO `quota_entries` VALUES ('quota:remain:7:1','refund','a',-7,'2027-01-04 13:48:46.730','[[\"quota\", 0, -7]]');
INSERT INTO `quota_entries` VALUES ('quota:remain:7:1','settle','b',20,'2027-01-04 13:48:46.730','[[\"quota\", 0, 20]]');
INSERT INTO `quota_entries` VALUES ('quota:remain:7:1','charge','é\\x00',1,'2027-01-04 13:48:46.730','[[\"quota\", 0, 1]]');
CREATE TABLE `quota_schema` (
  `version` bigint NOT NULL,
  PRIMARY KEY (`version`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_unicode_ci;
INSERT INTO `quota_schema` VALUES (1);
CREATE TABLE `quota_usage` (
  `account` varchar(380) COLLATE utf8mb4_0900_bin NOT NULL,
  `grant_name` varchar(380) COLLATE utf8mb4_0900_bin NOT NULL,
  `period` bigint NOT NULL,
  `used` bigint NOT NULL,
  PRIMARY KEY (`account`,`grant_name`,`period`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_0900_bin ROW_FORMAT=DYNAMIC;
INSERT INTO `quota_usage` VALUES ('quota:remain:7:1','quota',0,29);
